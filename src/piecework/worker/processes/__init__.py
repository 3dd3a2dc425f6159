"""The processes that run plain handlers, and how the handlers get there."""
