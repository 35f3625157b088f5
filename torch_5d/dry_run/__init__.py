"""One rank's real step at full size, on tensors that have no data and a process group that sends nothing."""
