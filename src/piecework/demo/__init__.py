"""A temporary market with an honest worker, one that dies and one that lies."""
