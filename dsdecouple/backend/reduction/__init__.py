"""How each optimizer wrapper reduces the gradient: over which ranks, of which parameters, in which order."""
