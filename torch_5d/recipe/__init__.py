"""Reads a TOML recipe into a model's source, a mesh and a plan, for every command that takes one."""
