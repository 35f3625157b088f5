"""Where weights come from, one box at a time."""
