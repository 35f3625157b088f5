"""Optimizers that look at a whole matrix, on weights that are cut."""
