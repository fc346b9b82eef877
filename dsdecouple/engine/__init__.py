"""The methods that the layer adds to an engine, and what becomes of those that it has."""
