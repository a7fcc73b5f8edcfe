"""An SVG chart of the ratios to the peers."""

import math
from collections.abc import Sequence
from html import escape

from bench.report import Outcome, number

_WIDTH, _PLOT_LEFT, _PLOT_RIGHT = 890, 470, 820
_TOP, _LINE_HEIGHT = 56, 22
_BETTER, _WORSE, _INK, _GRID = "#2b7bba", "#d9730d", "#222", "#ddd"


def _text(x: float, y: float, anchor: str, text: str) -> str:
    return f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}" fill="{_INK}">{escape(text)}</text>'


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{height}" fill="{colour}"/>'


def render(outcomes: Sequence[Outcome]) -> str:
    bars = [
        (f"{outcome.line.title} · {outcome.line.peer.label}", outcome.times_better)
        for outcome in outcomes
        if outcome.times_better and outcome.line.peer
    ]
    values = [0.5, 10, *(ratio for _, ratio in bars)]
    low, high = math.log10(min(values) / 1.2), math.log10(max(values))

    def x_of(ratio: float) -> float:
        return _PLOT_LEFT + (math.log10(ratio) - low) / (high - low) * (_PLOT_RIGHT - _PLOT_LEFT)

    bottom = _TOP + len(bars) * _LINE_HEIGHT
    legend = "How many times better Keepwhile is than the peer"
    parts = [_box(0, 0, _WIDTH, bottom + 12, "#fff"), _text(_WIDTH / 2, 20, "middle", legend)]
    for power in range(math.ceil(low), math.floor(high) + 1):
        x = x_of(10**power)
        parts.append(_box(x, _TOP - 4, 1, bottom - _TOP + 4, _GRID))
        parts.append(_text(x, _TOP - 10, "middle", f"{number(10**power)}x"))
    for index, (title, ratio) in enumerate(bars):
        y = _TOP + index * _LINE_HEIGHT
        left, right = sorted((x_of(1), x_of(ratio)))
        parts += [
            _text(_PLOT_LEFT - 10, y + 14, "end", title),
            _box(left, y + 3, max(right - left, 1), 14, _BETTER if ratio >= 1 else _WORSE),
            _text(_WIDTH - 10, y + 14, "end", f"{number(ratio)}x"),
        ]
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {bottom + 12}" '
        'font-family="sans-serif" font-size="12">'
    )
    return "\n".join([head, *parts, "</svg>\n"])
