"""`dsdecouple check`: stock DeepSpeed and the layer against plain PyTorch, under the user's config."""
