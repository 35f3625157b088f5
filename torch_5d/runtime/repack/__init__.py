"""Repacks a data rank's batch: only the tokens that are needed, each once, in microbatches of even cost."""
