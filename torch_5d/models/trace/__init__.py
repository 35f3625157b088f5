"""Traces a model's forward around stubs, to learn what passes between its parts."""
