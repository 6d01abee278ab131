"""The one place that knows of older stored formats. Each module brings one of them to today's, as it is read."""
