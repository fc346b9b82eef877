"""Each engine's state, and its one owner."""
