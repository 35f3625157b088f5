"""Gives failures names: dead, stuck and slow ranks, different plans, non-finite gradients, damaged copies."""
