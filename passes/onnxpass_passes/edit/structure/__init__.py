"""Edits that cut, extend and join graphs."""

__all__: list[str] = []
