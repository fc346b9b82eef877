"""Norms, clips and edits of a gradient, written once over shards."""
