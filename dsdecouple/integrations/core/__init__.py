"""What the opt-ins share. Programs without DeepSpeed load it too, so it imports DeepSpeed late."""
