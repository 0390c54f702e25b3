"""Rewrites that remove work for onnxruntime."""

__all__: list[str] = []
