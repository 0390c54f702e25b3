"""Rewrites that remove work from transformers."""

from onnxpass import Pass

__all__: list[str] = []

CANDIDATES: tuple[Pass, ...] = ()
"""The passes that tuning tries, in order."""
