"""What every writer and reader of checkpoints shares. Importing this does not import DeepSpeed."""
