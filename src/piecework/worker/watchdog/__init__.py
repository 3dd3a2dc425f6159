"""A process that gives back a worker's jobs when an async handler blocks its event loop or kills it."""
