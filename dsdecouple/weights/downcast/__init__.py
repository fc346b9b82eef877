"""Trained weights that the script gave in fp32, and that mixed precision stores in 16 bits."""
