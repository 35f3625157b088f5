"""Train one unmodified model over five kinds of parallelism at once."""
