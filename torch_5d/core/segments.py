"""A segment is a piece of the model that runs as one.

Segment 0 is all that precedes the blocks, block i is segment i + 1, and the norm and the head come last.
"""

ENTRY = 0
