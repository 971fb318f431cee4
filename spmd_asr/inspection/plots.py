"""Histograms as inline SVG."""

import html

from spmd_asr.inspection.figures import Figures

_WIDTH, _HEIGHT, _SIDE, _TOP, _BOTTOM = 420, 150, 14, 22, 20
_MOST_TICKS = 6


def histogram(title: str, spread: Figures) -> str:
    counts, width, title = spread["histogram"], spread["bin_width"], html.escape(title)
    step, floor, tallest = (_WIDTH - 2 * _SIDE) / len(counts), _HEIGHT - _BOTTOM, max(counts)
    marks = [
        f'<text x="{_SIDE}" y="12" font-weight="600">{title}</text>',
        f'<text x="{_WIDTH - _SIDE}" y="12" text-anchor="end">tallest bar: {tallest:,}</text>',
        f'<path d="M{_SIDE} {floor}H{_WIDTH - _SIDE}" stroke="currentColor"/>',
    ]
    for number, count in enumerate(counts):
        if count:
            height = max((floor - _TOP) * count / tallest, 1.5)  # one odd clip among millions still shows
            box = f'x="{_SIDE + number * step:.1f}" y="{floor - height:.1f}" width="{step - 1:.1f}"'
            label = f"{number * width:g} to {(number + 1) * width:g}: {count:,}"
            marks.append(f'<rect {box} height="{height:.1f}" fill="#3b82c4"><title>{label}</title></rect>')
    every = next((every for every in (1, 2) if len(counts) <= every * _MOST_TICKS), 5)
    for edge in range(0, len(counts) + 1, every):
        marks.append(
            f'<text x="{_SIDE + edge * step:.1f}" y="{_HEIGHT - 5}" text-anchor="middle">{edge * width:g}</text>'
        )
    frame = f'viewBox="0 0 {_WIDTH} {_HEIGHT}" width="{_WIDTH}" role="img" aria-label="{title}"'
    return f'<svg {frame} fill="currentColor" font-size="11">{"".join(marks)}</svg>'
