"""Fusions into standard ops."""

__all__: list[str] = []
