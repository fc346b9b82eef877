"""Runs the user's optimizer under DeepSpeed, on flat shards or on whole tensors as it needs."""
