"""Attention of some queries over one block of keys, on the best kernel for the device and the mask.

`masks` and `regions` say who sees whom. `backends` turns that into a few `KernelCall`s, each one launch.
"""
