"""Deferred init: a meta model's initialiser is recorded once, and replayed for each rank's shards alone."""
