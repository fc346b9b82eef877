"""The opt-ins that make training frameworks behave under DeepSpeed as they do on DDP."""
