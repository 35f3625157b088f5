"""Saving and loading under any layout, and which checkpoints a run keeps."""
