"""The `accelerate` opt-in. Programs that never use DeepSpeed load it too, so it imports DeepSpeed late."""
