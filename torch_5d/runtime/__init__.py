"""One call of a parallel model: the batch, its microbatches, and the stages that run them."""
