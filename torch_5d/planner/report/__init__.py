"""What `plan` returns, and its text, page and recipe."""
