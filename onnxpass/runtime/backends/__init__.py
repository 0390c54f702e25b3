"""The built-in backends. Each module is one, and imports its runtime."""
