"""The gradient buffer of each optimizer wrapper: who holds the gradient now, and where its shards are."""
