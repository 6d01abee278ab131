"""A package, so that child processes find it before any `tests` that a library has installed."""
