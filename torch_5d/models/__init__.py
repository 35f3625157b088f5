"""What a model is. The only place that knows a model family."""
