"""The commands that are not passes. Each has `configure(parser)` and `execute(args)`."""
