"""What the dimensions share."""
