"""Passes that convert between opsets and types, or hand the model to another library."""

__all__: list[str] = []
