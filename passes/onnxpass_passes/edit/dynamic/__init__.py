"""Edits that make a fixed size dynamic."""

__all__: list[str] = []
