"""Keeps the model's weights and DeepSpeed's copies of them in step."""
