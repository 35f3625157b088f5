"""What a model is made from. Importing it loads neither torch nor transformers."""
