"""Where weights come from, one box at a time: deferred init, pretrained files, and materialising shards."""
