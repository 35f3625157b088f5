"""Attention of some queries over one block of keys, on the best kernel for the device and the mask.

`masks` says who sees whom. `backends` turns that into a few `Call`s, each one launch of a kernel.
"""
