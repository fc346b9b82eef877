"""Speed and memory, as ratios to stock DeepSpeed in the same run."""
