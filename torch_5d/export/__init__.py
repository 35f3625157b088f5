"""An export: the model's source with new weights, as a folder that `from_pretrained` loads."""
