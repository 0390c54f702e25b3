"""The chart of error against gain for the plans that `quantize` tried."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

_TICKS = 5


def tradeoff_chart(record: Mapping[str, Any]) -> dict[str, Any] | None:
    """Points and ticks on axes that run from 0 to 1. Errors lie on a logarithmic axis."""
    attempts, budget = record["attempts"], record["max_error"]
    if not attempts:
        return None
    measured = record["speed_up"] if record["goal"] == "speed" else 1 / record["size"]
    # The estimates are against the lossless model, and the chart is against the original.
    start = record["lossless_speed_up"] if record["goal"] == "speed" else 1
    gains = [start * attempt["estimated_gain"] for attempt in attempts]
    errors = [attempt[key] for attempt in attempts for key in ("error", "upper_bound")]
    least, most = min(budget, *filter(None, errors), budget / 2) / 1.5, max(budget, *errors) * 1.5
    low, high = min(1, start, measured), 1.05 * max(measured, *gains)

    def x(error: float) -> float:
        return math.log(max(error, least) / least) / math.log(most / least)

    def y(gain: float) -> float:
        return float((gain - low) / (high - low))

    shares = [tick / (_TICKS - 1) for tick in range(_TICKS)]
    return {
        "plans": [
            {**plan, "x": x(plan["error"]), "end": x(plan["upper_bound"]), "y": y(gain)}
            for plan, gain in zip(attempts, gains, strict=True)
        ],
        "result": (x(record["metrics"].get("error", 0)), y(measured)),
        "budget": x(budget),
        "ticks": [(s, least * (most / least) ** s, low + s * (high - low)) for s in shares],
    }
