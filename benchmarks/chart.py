"""The bar chart of speed-ups that the README shows."""

import statistics
from html import escape

_ROW, _LEFT, _TOP, _WIDTH = 28, 160, 50, 520
_OURS, _PEER = "#2563eb", "#9ca3af"


def draw(ours, best_peer):
    """An SVG from two mappings of model to speed-up. Bars start at 1x."""
    rows = [(name, ours[name], best_peer[name]) for name in sorted(ours, key=ours.get)[::-1]]
    means = (statistics.geometric_mean(side.values()) for side in (ours, best_peer))
    rows.append(("geometric mean", *means))
    ratios = [ratio for _, *pair in rows for ratio in pair]
    low, high = min(1, *ratios), max(1.1, *ratios)
    height = _TOP + _ROW * len(rows) + 8

    def x(ratio):
        return round(_LEFT + _WIDTH * (ratio - low) / (high - low), 1)

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="740" height="{height}" '
        'font-family="sans-serif" font-size="12" fill="#1f2937">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="12" y="20" font-weight="bold">Speed-up in onnxruntime, one thread</text>',
        f'<text x="12" y="38"><tspan fill="{_OURS}">&#9632;</tspan> onnxpass &#160; '
        f'<tspan fill="{_PEER}">&#9632;</tspan> the best of six other tools on each model</text>',
    ]
    for index, (name, *pair) in enumerate(rows):
        top = _TOP + _ROW * index
        parts.append(
            f'<text x="{_LEFT - 8}" y="{top + 16}" text-anchor="end">{escape(name)}</text>'
        )
        for y, ratio, colour in zip((top, top + 12), pair, (_OURS, _PEER), strict=True):
            start, end = sorted((x(1), x(ratio)))
            parts += [
                f'<path d="M{start} {y}H{end}v11H{start}z" fill="{colour}"/>',
                f'<text x="{end + 5}" y="{y + 10}" font-size="10">{ratio:.2f}x</text>',
            ]
    parts.append(f'<path d="M{x(1)} {_TOP - 3}V{height - 8}" stroke="#1f2937"/></svg>\n')
    return "\n".join(parts)
