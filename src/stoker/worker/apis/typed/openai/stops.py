"""Ends a text that arrives in pieces before the first of its stop sequences."""

from __future__ import annotations

from collections.abc import Sequence


class StopFilter:
    """Owns the end of the text so far, for as long as that may be the start of a stop sequence."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.held = ""
        self.has_stopped = False

    def feed(self, piece: str) -> str:
        """Gives the text that is now certain to belong to the answer."""
        text = self.held + piece
        # The sequence that is complete first wins, so that it makes no difference how the text is cut into pieces.
        if found := [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.held, self.has_stopped = "", True
            return text[: min(found)[1]]
        earliest = max(0, len(text) - max(map(len, self._stops), default=0))
        starts = range(earliest, len(text))
        cut = next((at for at in starts if any(stop.startswith(text[at:]) for stop in self._stops)), len(text))
        self.held = text[cut:]
        return text[:cut]
