"""Runs real blocks on a few tokens, to show that a layout leaves their results as they are."""
