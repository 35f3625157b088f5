"""One layout's memory, traffic and step time."""
