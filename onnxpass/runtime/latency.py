"""Measuring latency."""

__all__: list[str] = []
