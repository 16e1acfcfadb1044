"""Output for people. Colour and progress appear only on a terminal."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence

from stoker.policy.incident_text import harmless

GREEN, YELLOW, RED, BOLD, DIM = "32", "33", "31", "1", "2"


def paint(text: str, style: str | None) -> str:
    is_coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return f"\x1b[{style}m{text}\x1b[0m" if style and is_coloured else text


def print_table(headings: Sequence[str], rows: Sequence[Sequence[object]], styles: dict[str, str]) -> None:
    """One line for each row, however narrow the terminal. `styles` colours the cells that have these texts."""
    cells = [["-" if cell is None else harmless(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(headings, *cells, strict=True)]
    print(paint("  ".join(map(str.ljust, headings, widths)).rstrip(), BOLD))
    for row in cells:
        padded = (
            paint(text, styles.get(text)) + " " * (width - len(text)) for text, width in zip(row, widths, strict=True)
        )
        print("  ".join(padded).rstrip())


@contextlib.contextmanager
def progress(text: str) -> Iterator[Callable[[str], None]]:
    """A spinner on standard error. Gives the function that changes its text."""
    if not sys.stderr.isatty():
        yield lambda text: None
        return
    from rich.console import Console
    from rich.text import Text

    with Console(stderr=True).status(Text(text)) as status:
        yield lambda text: status.update(Text(harmless(text)))


@contextlib.contextmanager
def progress_bar(text: str) -> Iterator[Callable[[str, float], None]]:
    """A bar on standard error. Gives the function that sets its text, and how full it is from 0 to 1."""
    if not sys.stderr.isatty():
        yield lambda text, share: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = BarColumn(bar_width=24), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    # Drawn seldom, since it takes its CPU time from what is being measured.
    with Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=2) as bar:
        task = bar.add_task(text, total=1)
        yield lambda text, share: bar.update(task, description=harmless(text), completed=share)
