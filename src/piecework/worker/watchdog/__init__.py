"""A process that speaks for a worker while an async handler blocks its event loop, or after one has killed it."""
