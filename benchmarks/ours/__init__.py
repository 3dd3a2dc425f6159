"""Piecework's creators and workers, on the public SDK."""
