"""The approximation of Gelu by Tanh, as a pattern."""

from __future__ import annotations

from math import pi, sqrt

from onnxpass import op, variables

(x,) = variables("x")

_cubic = 0.044715 * x * x * x | 0.044715 * x**3

_argument = sqrt(2 / pi) * (x + _cubic) | sqrt(2 / pi) * x * (1 + 0.044715 * x * x)

TANH_GELU = 0.5 * x * (1 + op.Tanh(_argument))
