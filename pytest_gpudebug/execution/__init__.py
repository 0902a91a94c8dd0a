"""How trials are executed."""
