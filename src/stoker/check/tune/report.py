"""What `stoker tune` found, as text and as JSON. The JSON is a public format: keys may be added, never changed."""

import itertools
import math
import shutil
import string
import sys
import textwrap
from typing import Any, NamedTuple

from stoker.check.answers import duration
from stoker.check.tune.keys import keys_of
from stoker.check.tune.session import Findings, describe
from stoker.domain.secrets import redact, redact_all
from stoker.policy.incident_text import harmless
from stoker.policy.memory_text import megabytes
from stoker.policy.tuning.search import objection, standing
from stoker.policy.tuning.space import Probe, Rejection, Result
from stoker.telemetry.terminal import BOLD, GREEN, RED, YELLOW, paint, print_table

_FORMAT_VERSION = 1
_VERDICTS = {Rejection.ANSWERS: "changes answers", Rejection.FAILS: "fails", Rejection.NO_ROOM: "does not fit"}
_STYLES = {"best": GREEN, "over --p99": YELLOW, "over --memory": YELLOW, **dict.fromkeys(_VERDICTS.values(), RED)}
_CHART_WIDTH, _CHART_HEIGHT, _MARGIN = 80, 12, 6
_WIDEST = 100


class Row(NamedTuple):
    """One setting under one number of clients."""

    label: str  # a letter, which fits in the chart where numbers would run together
    probe: Probe
    result: Result
    objection: Result | None  # what rules it out


def winning_keys(findings: Findings) -> dict[str, int | str]:
    """The winner, as keys of a model's YAML."""
    return keys_of(findings.winner.setting, findings.tuning) if findings.winner else {}


def to_json(findings: Findings, written: str | None) -> dict[str, Any]:
    def fields(row: Row) -> dict[str, Any]:
        setting, result = row.probe.setting, row.result
        figures = {
            "requests_per_second": result.rate,
            "p50_seconds": result.p50,
            "p99_seconds": result.p99,
            "memory_bytes": result.memory,
        }
        return {
            "workers": setting.workers,
            "threads": setting.threads,
            "batch_size": setting.batch_size,
            "max_batch_delay": "auto" if setting.delay is None else setting.delay,
            "clients": row.probe.clients,
            **(dict.fromkeys(figures) if result.rejection else figures),
            "is_present": setting == findings.present,
            "meets_goal": not row.objection and findings.goal.is_met_by(result),
            "rejected": row.objection.rejection.value if row.objection and row.objection.rejection else None,
            "reason": redact(row.objection.reason) if row.objection else None,
        }

    rows = _rows(findings)
    return {
        "version": _FORMAT_VERSION,
        "model": findings.subject,
        "cpus": findings.cpus,
        "samples": findings.samples,
        "seconds": findings.seconds,
        "goal": {"p99_seconds": findings.goal.p99, "memory_bytes": findings.goal.memory},
        "trials": list(map(fields, rows)),
        "best": next((fields(row) for row in rows if row.probe == findings.winner), None),
        "yaml": winning_keys(findings),
        "written": written,
        "notes": redact_all(findings.notes),
    }


def print_findings(findings: Findings) -> None:
    rows = _rows(findings)
    samples = f"{findings.samples} sample{'s' * (findings.samples > 1)}"
    cpus = f"{findings.cpus} CPU{'s' * (findings.cpus > 1)}"
    print(paint(harmless(findings.subject), BOLD), f"on {cpus}, with {samples}, in {findings.seconds:.0f} s\n")
    headings = ["", "Workers", "Threads", "Batch", "Clients", "Requests/s", "p50", "p99", "Memory", "", ""]
    print_table(headings, [[row.label, *_cells(row, findings)] for row in rows], _STYLES)
    if chart := _chart(rows, findings):
        print(f"\n{chart}")
    reasons: dict[str, list[str]] = {}
    for row in rows:
        if row.objection:
            reasons.setdefault(row.objection.reason, []).append(row.label)
    for paragraph in [*(f"({', '.join(labels)}) {reason}" for reason, labels in reasons.items()), *findings.notes]:
        _say(paragraph)
    _say(_conclusion(rows, findings))
    if keys := winning_keys(findings):
        print("\n" + "\n".join(f"    {key}: {value}" for key, value in keys.items()))


def _rows(findings: Findings) -> list[Row]:
    """In order of latency, so that the table shows what each further wait buys."""
    results = findings.results
    probes = sorted(standing(results), key=lambda probe: (bool(results[probe].rejection), results[probe].p99))
    labels = itertools.chain(string.ascii_letters, itertools.repeat("+"))
    return [Row(next(labels), probe, results[probe], objection(probe.setting, results)) for probe in probes]


def _cells(row: Row, findings: Findings) -> list[object]:
    (setting, clients, _), result, goal = row.probe, row.result, findings.goal
    figures: list[object] = [_rate(result.rate), duration(result.p50), duration(result.p99), megabytes(result.memory)]
    if row.objection and row.objection.rejection:
        verdict = _VERDICTS[row.objection.rejection]
    elif goal.memory and result.memory > goal.memory:
        verdict = "over --memory"
    elif goal.p99 and result.p99 > goal.p99:
        verdict = "over --p99"
    else:
        verdict = "best" if row.probe == findings.winner else ""
    present = "as it is now" if setting == findings.present else ""
    return [*setting[:3], clients, *([None] * 4 if result.rejection else figures), verdict, present]


def _chart(rows: list[Row], findings: Findings) -> str:
    """Each point is its row's letter. Empty if there is nothing to compare."""
    # The winner is drawn last, so that no other point hides it.
    points = sorted((row for row in rows if not row.objection), key=lambda row: row.probe == findings.winner)
    if len(points) < 2:
        return ""
    width = max(40, min(_CHART_WIDTH, shutil.get_terminal_size().columns)) - _MARGIN - 2
    # Latency spans orders of magnitude, so it is drawn by its logarithm.
    places, top = [math.log10(row.result.p99) for row in points], max(row.result.rate for row in points)
    left, span = min(places) - 0.1, max(places) - min(places) + 0.2
    cells = [[" "] * width for _ in range(_CHART_HEIGHT + 1)]
    for place, row in zip(places, points, strict=True):
        label = f"[{row.label}]" if row.probe == findings.winner else row.label
        column = 1 + round((place - left) / span * (width - 3)) - len(label) // 2
        cells[round(row.result.rate / top * _CHART_HEIGHT)][column : column + len(label)] = label
    rates = {0: "0", _CHART_HEIGHT // 2: _rate(top / 2), _CHART_HEIGHT: _rate(top)}
    lines = [f"{rates.get(at, ''):>{_MARGIN}} |{''.join(line)}".rstrip() for at, line in enumerate(cells)]
    low, middle, high = (duration(10 ** (left + span * share)) for share in (0, 0.5, 1))
    axis = [f"+{'-' * width}", f" {low:<10}{middle:^{width - 20}}{high:>10}"]
    title = "Requests a second against p99 latency"
    return "\n".join([title, *reversed(lines), *(f"{'':{_MARGIN}} {line}" for line in axis)])


def _conclusion(rows: list[Row], findings: Findings) -> str:
    winner, goal = findings.winner, findings.goal
    usable = [row.result for row in rows if not row.objection]
    if not usable:
        return "No setting can be used."
    if not winner:
        least = [f"the lowest p99 was {duration(min(each.p99 for each in usable))}"] if goal.p99 else []
        least += [f"the least memory was {megabytes(min(each.memory for each in usable))}"] if goal.memory else []
        return f"No setting is within the limits: {' and '.join(least)}."
    result = findings.results[winner]
    text = (
        f"Best: {describe(winner.setting)}. That serves {_rate(result.rate)} requests a second to {winner.clients} "
        f"client{'s' * (winner.clients > 1)}, with a p99 of {duration(result.p99)}."
    )
    if winner.setting == findings.present:
        return f"{text} The model already runs this way."
    now = [row.result.rate for row in rows if row.probe.setting == findings.present and not row.result.rejection]
    return f"{text} That is {result.rate / max(now):.2f} times the present setting's rate." if now else text


def _rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"


def _say(paragraph: str) -> None:
    width = min(shutil.get_terminal_size().columns, _WIDEST) if sys.stdout.isatty() else _WIDEST
    print("\n" + textwrap.fill(harmless(redact(paragraph)), width, break_long_words=False, break_on_hyphens=False))
