"""Which engines a backward reaches, and getting each its own gradient."""
