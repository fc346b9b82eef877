"""What the user's optimizer is shown under DeepSpeed."""
