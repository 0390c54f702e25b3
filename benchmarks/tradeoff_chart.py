"""The chart of speed-up against error that the README shows."""

import math
from html import escape

_LEFT, _TOP, _WIDTH, _HEIGHT = 50, 68, 660, 300
_LEAST, _MOST = 0.002, 1.5
_OURS, _PEER = "#2563eb", "#9ca3af"


def draw(ours, stock, budget):
    """An SVG from our record for each model, and a list of the stock settings' records."""
    ours = {name: record for name, record in ours.items() if record}
    # A setting without any error found nothing to quantize.
    stock = [record for record in stock if record["error"] > 1e-5]
    top = math.ceil(max([1, *(record["speed_up"] for record in (*ours.values(), *stock))]) + 0.1)

    def x(error):
        share = math.log(min(max(error, _LEAST), _MOST) / _LEAST) / math.log(_MOST / _LEAST)
        return round(_LEFT + _WIDTH * share, 1)

    def y(speed_up):
        return round(_TOP + _HEIGHT * (1 - speed_up / top), 1)

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="740" height="{_TOP + _HEIGHT + 44}" '
        'font-family="sans-serif" font-size="12" fill="#1f2937">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="12" y="20" font-weight="bold">Speed-up against error on unseen inputs, '
        "in onnxruntime on one thread</text>",
        f'<text x="12" y="38"><tspan fill="{_OURS}">&#9679;</tspan> onnxpass quantize --max-error '
        f'{budget} &#160; <tspan fill="{_PEER}">&#9679;</tspan> onnxruntime\'s quantizers on the '
        "same models, a dot for each setting</text>",
        f'<path d="M{_LEFT} {_TOP}H{x(budget)}V{y(1)}H{_LEFT}z" fill="#eff6ff"/>',
        f'<text x="{_LEFT}" y="{_TOP - 5}" fill="{_OURS}">faster, and within budget</text>',
        f'<text x="{_LEFT + _WIDTH / 2}" y="{y(0) + 36}" text-anchor="middle">'
        "error: RMS difference over the output's standard deviation</text>",
    ]
    for speed_up in range(top + 1):
        parts += [
            f'<path d="M{_LEFT} {y(speed_up)}h{_WIDTH}" stroke="#e5e7eb"/>',
            f'<text x="{_LEFT - 6}" y="{y(speed_up) + 4}" text-anchor="end">{speed_up}x</text>',
        ]
    for error in (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1):
        parts.append(f'<text x="{x(error)}" y="{y(0) + 16}" text-anchor="middle">{error}</text>')
    for records, colour in ((stock, _PEER), (ours.values(), _OURS)):
        places = ((x(record["error"]), y(record["speed_up"])) for record in records)
        parts += [f'<circle cx="{a}" cy="{b}" r="4.5" fill="{colour}"/>' for a, b in places]
    line = -math.inf
    for name, record in sorted(ours.items(), key=lambda item: -item[1]["speed_up"]):
        line = max(y(record["speed_up"]) + 4, line + 12)  # Labels must not overlap.
        at = x(record["error"])
        anchor, at = ("end", at - 8) if at > _LEFT + 160 else ("start", at + 8)
        label = f"{escape(name)} {record['speed_up']:.1f}x"
        parts.append(
            f'<text x="{at}" y="{line}" font-size="11" text-anchor="{anchor}">{label}</text>'
        )
    return "\n".join([*parts, "</svg>\n"])
