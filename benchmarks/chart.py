"""A bar chart of the headline cases, as SVG."""

from collections.abc import Mapping
from html import escape
from statistics import median

from benchmarks.lab import Case

HEADLINES = (
    *("mixed", "mixed_p99", "mixed_best", "pictures"),
    *("echo", "latency", "binary", "grpc", "memory", "recovery", "start", "footprint"),
)
PANEL, LABEL, BAR, ROW = 430, 150, 210, 20  # pixels
# Mid-tones stand out on white and on black. An SVG in an <img> cannot know which page it is on.
TEXT, OURS, THEIRS = "#777f89", "#e8590c", "#8b949e"


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"


def draw(cases: Mapping[str, Case]) -> str:
    panels = [cases[name] for name in HEADLINES if name in cases and cases[name].samples]
    parts, top = [], 0
    for first in range(0, len(panels), 2):
        pair = panels[first : first + 2]
        for column, case in enumerate(pair):
            parts.append(f'<g transform="translate({column * PANEL} {top})">\n{_panel(case)}\n</g>')
        top += ROW * (max(len(case.samples) for case in pair) + 3)
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{2 * PANEL}" height="{top}" viewBox="0 0 {2 * PANEL} {top}" '
        f'font-family="sans-serif" font-size="13" fill="{TEXT}" role="img"><title>Stoker beside its peers</title>'
    )
    return "\n".join([opening, *parts, "</svg>\n"])


def _panel(case: Case) -> str:
    medians = {name: median(samples) for name, samples in case.samples.items()}
    more_is_better = case.unit == "requests/s"
    parts = [
        f'<text x="4" y="16" font-weight="bold">{escape(case.title)}</text>',
        f'<text x="4" y="33">{escape(case.unit)}, {"higher" if more_is_better else "lower"} is better</text>',
    ]
    for row, name in enumerate(sorted(medians, key=medians.__getitem__, reverse=more_is_better), start=2):
        y, width = row * ROW + 2, max(1, round(BAR * medians[name] / (max(medians.values()) or 1)))
        colour = OURS if name.startswith("stoker") else THEIRS
        parts += [
            f'<text x="{LABEL - 6}" y="{y + 12}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{LABEL}" y="{y}" width="{width}" height="{ROW - 5}" rx="2" fill="{colour}"/>',
            f'<text x="{LABEL + width + 6}" y="{y + 12}">{figure(medians[name])}</text>',
        ]
    return "\n".join(parts)
