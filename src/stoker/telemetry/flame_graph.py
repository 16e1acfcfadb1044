"""Draws stacks as a flame graph: one SVG file with no script, which any browser shows.

py-spy draws one too, but of a single process and with its idle time.
"""

import os
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from html import escape

from stoker.policy.profile import Frame, Stacks

_WIDTH, _MARGIN, _ROW, _TOP = 1200, 10, 18, 56
_CHARACTER = 7.3  # the width of one, at 12 px in a monospaced font
_NARROWEST = 0.5
_DEEPEST = 200
_LEGEND = "Width is time, and each box is called by the one above it. Blue is the model's own code. Hover for details."


@dataclass
class _Node:
    """One frame under one chain of callers."""

    count: int = 0
    callees: dict[Frame, "_Node"] = field(default_factory=dict)


def flame_graph(title: str, stacks: Stacks, is_own: Callable[[Frame], bool]) -> str:
    root = _Node(stacks.total())
    for stack, count in stacks.items():
        node = root
        for frame in stack[:_DEEPEST]:
            node = node.callees.setdefault(frame, _Node())
            node.count += count
    scale = (_WIDTH - 2 * _MARGIN) / max(1, root.count)
    boxes = list(_place(root, _MARGIN, 0, scale))
    height = _TOP + _ROW * (1 + max((depth for *_, depth in boxes), default=0)) + _MARGIN
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" font-family="monospace" '
        f'font-size="12"><title>{_text(title)}</title><style>g:hover rect {{ stroke: black }}</style>',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{_MARGIN}" y="22" font-size="16">{_text(title)}</text>',
        f'<text x="{_MARGIN}" y="42" fill="#555">{_text(_LEGEND)}</text>',
    ]
    for frame, count, left, depth in boxes:
        width, top = count * scale, _TOP + depth * _ROW
        label, room = f"{frame.function} {os.path.basename(frame.file)}:{frame.line}", int((width - 6) / _CHARACTER)
        label = label if len(label) <= room else f"{label[: room - 1]}…" if room > 2 else ""
        shade = zlib.crc32(frame.file.encode(errors="replace")) % 40
        hue = 190 + shade // 2 if is_own(frame) else 10 + shade
        details = f"{frame.function}\n{frame.file}:{frame.line}\n{count / root.count:.1%}, {count:,} samples"
        parts.append(
            f'<g><title>{_text(details)}</title><rect x="{left:.1f}" y="{top}" width="{width:.1f}" '
            f'height="{_ROW - 1}" rx="2" fill="hsl({hue},85%,72%)" stroke="white" stroke-width="0.5"/>'
            f'<text x="{left + 3:.1f}" y="{top + 13}">{_text(label)}</text></g>'
        )
    return "\n".join([*parts, "</svg>\n"])


def _place(node: _Node, left: float, depth: int, scale: float) -> Iterator[tuple[Frame, int, float, int]]:
    """The widest first, so that the hottest path runs down the left edge."""
    for frame, callee in sorted(node.callees.items(), key=lambda pair: -pair[1].count):
        if callee.count * scale >= _NARROWEST:
            yield frame, callee.count, left, depth
            yield from _place(callee, left, depth + 1, scale)
        left += callee.count * scale


def _text(text: str) -> str:
    """A sample that was read while the worker wrote it may hold any character, and XML forbids some."""
    return escape("".join(each if each.isprintable() or each == "\n" else "?" for each in text))
