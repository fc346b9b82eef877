"""The master weights of each optimizer wrapper: their layout, the write-back and the all-gather."""
