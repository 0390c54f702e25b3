"""onnxruntime's own ops, and what inference should know of those that passes add."""

from __future__ import annotations

from onnxpass import Facts, Site, infers

DOMAIN = "com.microsoft"


@infers("FastGelu", "RotaryEmbedding", domain=DOMAIN)
def _same_type(site: Site) -> Facts:
    return Facts(site.inputs[0].type)


@infers("MultiHeadAttention", domain=DOMAIN)
def _attention(site: Site) -> Facts:
    query, _, values = site.inputs[:3]
    (batch, length, _), sizes = query.shape, values.shape
    width = sizes[2] if len(sizes) == 3 else sizes[1] * sizes[3]
    return Facts.of(query.dtype, (batch, length, width))
