"""The batch engine, behind the SDK's `map` and `piecework map`. One `map` is a run."""
