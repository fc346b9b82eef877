"""The methods that the layer adds to an engine, and what becomes of `step()` and `zero_grad()`."""
