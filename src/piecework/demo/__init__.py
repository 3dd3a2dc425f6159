"""A temporary market with honest workers, one that dies and one that lies."""
