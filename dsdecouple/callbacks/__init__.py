"""Callbacks that log gradient norms from before the clip. Each framework has a module, which imports it."""
