"""Measures a cluster's rates, for the cost model."""
