"""`torch-5d train`: recipes, data and a loop over the public interface. None of its names is public."""
