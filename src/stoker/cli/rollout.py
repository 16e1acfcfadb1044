"""`stoker rollout` and `stoker rollback`."""

import contextlib
import sys
from json import dumps

import msgspec

from stoker.api.client import Client, RequestFailed, Unreachable
from stoker.cli.connecting import HERE, Where, connect
from stoker.cli.manage import carry_out
from stoker.domain.errors import ConfigError, StokerError
from stoker.domain.rollout import RolloutState, RolloutStatus, VersionFigures
from stoker.policy.incident_text import harmless, render
from stoker.policy.memory_text import megabytes
from stoker.telemetry.terminal import GREEN, RED, paint, print_table, progress

_INTERRUPTED = 130


def rollout(
    model: str,
    /,
    *,
    canary: str | None = None,
    shadow: bool = False,
    now: bool = False,
    step_seconds: int | None = None,
    step_requests: int | None = None,
    workers: int | None = None,
    no_wait: bool = False,
    json: bool = False,
    where: Where = HERE,
) -> int:
    """Move a model's requests to a new version in steps, and back if that version does worse.

    It exits with 0 if the new version becomes the default or, with --shadow, if it gives the same answers.
    Otherwise it exits with 1.

    Examples: `stoker rollout resnet/2.0 --canary 10`, `stoker rollout resnet/2.0 --shadow`

    Parameters
    ----------
    model
        NAME/VERSION of a registered version. Give only NAME to watch a running rollout, or to see the last one.
    canary
        The percentage of requests that the new version gets in the first step.
    shadow
        Send the new version copies of the requests, and report how its answers differ. No client gets those answers.
    now
        Make the new version the default at once, without a trial.
    step_seconds
        The minimum length of each step, in seconds. The default is 10.
    step_requests
        The minimum number of requests that the new version must answer in each step. The default is 50.
    workers
        The new version's number of workers. By default, a canary gets at least as many as the default version has.
    no_wait
        Return at once. The server continues the rollout.
    json
        Print the server's figures.
    """
    ways = (canary is not None) + shadow + now
    is_tuned = (step_seconds, step_requests, workers) != (None, None, None)
    if "/" not in model and (ways or is_tuned):
        raise ConfigError(f"Name the version to roll out, as in {model}/2.0.", "`stoker status` lists the versions.")
    if "/" in model and ways != 1:
        raise ConfigError("Give one of --canary PERCENT, --shadow and --now.")
    if now and is_tuned:
        raise ConfigError("--now has no steps, and leaves the workers as they are.")
    if now:
        return carry_out(lambda client: client.set_default(model), "Switching", json, where)
    with connect(where) as client:
        if ways:
            status = client.rollout(
                model,
                canary=None if canary is None else _percent(canary),
                shadow=shadow,
                step_seconds=step_seconds,
                step_requests=step_requests,
                workers=workers,
                wait=False,
            )
        else:
            status = client.rollout_status(model)
        again = f"`stoker rollout {status.model_name}` follows it, and `stoker rollback {status.model_name}` ends it."
        try:
            status = status if no_wait else _follow(client, status, is_quiet=json)
        except KeyboardInterrupt:
            print(harmless(f"The rollout goes on. {again}"), file=sys.stderr)
            return _INTERRUPTED
        except Unreachable as error:
            raise StokerError(error.message, f"The rollout goes on when the server is back. {again}") from None
        if json:
            print(dumps(msgspec.to_builtins(status), indent=2))
        else:
            _report(client, status, again)
    return int(status.is_over and not status.succeeded)


def rollback(model: str, /, *, json: bool = False, where: Where = HERE) -> int:
    """End a model's rollout or, if there is none, return to its previous default version.

    Example: `stoker rollback resnet`

    Parameters
    ----------
    model
        NAME, without a version.
    json
        Print the server's reply.
    """
    return carry_out(lambda client: client.rollback(model), "Loading the previous version", json, where)


def _percent(text: str) -> float:
    try:
        return float(text.strip().removesuffix("%"))
    except ValueError:
        raise ConfigError(f"--canary takes a per cent such as 10, not {text!r}.") from None


def _follow(client: Client, status: RolloutStatus, is_quiet: bool) -> RolloutStatus:
    """Prints a line for each step, and keeps one below it that says what the step waits for."""
    updates, said = client.follow_rollout(status), None
    while not status.is_over:
        if (step := (status.state, status.percent)) != said and not is_quiet:
            print(harmless(_headline(status)), flush=True)
        said = step
        with progress(status.message) as show:
            while (status.state, status.percent) == said:
                status = next(updates)
                show(f"{status.message} ({status.progress:.0%}; {status.new.errors} errors)")
    return status


def _headline(status: RolloutStatus) -> str:
    subject = f"{status.model_name} {status.version}"
    if status.state is RolloutState.WAITING:
        return status.message
    if status.shadow:
        return f"{subject} gets copies of the requests that {status.from_version} answers."
    return f"{subject} gets {status.percent:g} % of the requests, and {status.from_version} the rest."


def _report(client: Client, status: RolloutStatus, again: str) -> None:
    if status.old.requests or status.new.requests:
        print()
        headings = ("VERSION", "REQUESTS", "ERRORS", "REJECTED", "P50", "P99", "GROWTH")
        print_table(headings, [_row(status.from_version, status.old), _row(status.version, status.new)], {})
        print()
    if comparison := status.comparison:
        print(f"Compared {comparison.compared:,} answers, and left out {comparison.skipped:,} requests.")
        for difference in comparison.differences:
            print(harmless(f"  {difference}"))
    if status.incident:
        with contextlib.suppress(RequestFailed):  # a port that also serves predictions does not list them
            for incident in client.incidents(status.model_name):
                if incident.id == status.incident:
                    print(f"{render(incident)}\n")
    if status.is_over:
        print(paint(harmless(status.message), GREEN if status.succeeded else RED))
    else:
        print(harmless(f"{status.message} {again}"))


def _row(version: str, figures: VersionFigures) -> list[object]:
    p50, p99 = (None if each is None else f"{each:,.1f} ms" for each in (figures.p50_ms, figures.p99_ms))
    return [version, figures.requests, figures.errors, figures.rejected, p50, p99, megabytes(figures.memory_growth)]
