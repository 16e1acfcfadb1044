"""The command line of `stoker tune`."""

import logging
import re
import signal
from collections.abc import Sequence
from dataclasses import replace
from json import dumps
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from stoker.check.answers import Sample
from stoker.check.captured import one_model
from stoker.check.samples import read_samples
from stoker.check.tune.bench import Bench
from stoker.check.tune.destination import yaml_to_write
from stoker.check.tune.report import print_findings, to_json, winning_keys
from stoker.check.tune.session import Findings, Options, tune_model
from stoker.cli.flags import (
    PROFILES,
    AsFlag,
    AtolFlag,
    ConfigFlag,
    ContentTypeFlag,
    Positive,
    RtolFlag,
    SetFlag,
    TaskFlag,
    TrustRemoteCodeFlag,
    setting_flags,
)
from stoker.cli.interrupts import run_until_signal
from stoker.config.kinds import MEMORY
from stoker.config.load import load_settings
from stoker.config.settings import Settings
from stoker.domain.errors import ConfigError
from stoker.domain.spec import Registration
from stoker.policy.differences import USUAL_TOLERANCE, Tolerance
from stoker.policy.incident_text import harmless
from stoker.policy.tuning.space import Goal
from stoker.store.targets import handler_of_task
from stoker.store.yaml_editing import set_keys
from stoker.telemetry.terminal import progress_bar


def tune(
    target: str,
    /,
    *,
    input: Annotated[list[Path] | None, Parameter(alias="-i", json_list=False)] = None,
    content_type: ContentTypeFlag = None,
    p99: Annotated[str | None, Parameter(name="--p99")] = None,
    memory: str | None = None,
    write: bool = False,
    minutes: Annotated[float, Parameter(validator=validators.Number(gt=0))] = 5,
    max_workers: Positive = None,
    max_batch_size: Positive = None,
    rtol: RtolFlag = USUAL_TOLERANCE.relative,
    atol: AtolFlag = USUAL_TOLERANCE.absolute,
    task: TaskFlag = None,
    trust_remote_code: TrustRemoteCodeFlag = False,
    config: ConfigFlag = None,
    set_: SetFlag = None,
    as_: AsFlag = "stoker",
    json: bool = False,
) -> int:
    """Find the workers, threads and batch size that serve a model fastest on this machine.

    It exits with 1 if no combination is acceptable.

    Example: `stoker tune sentiment --input reviews/ --p99 200ms --write`

    Parameters
    ----------
    target
        A model, named as for `stoker serve`.
    input
        A file with one request's body, or a folder of such files. Can be repeated.
    p99
        The latency that 99 % of requests must stay within, such as 200ms or 1.5s.
    memory
        The most that all of the model's workers may take together, such as 4GB.
    write
        Save the best settings in the YAML file of the model's folder.
    minutes
        Roughly how many minutes the search may take. The default is 5. It usually ends sooner.
    max_workers
        The most workers to try. The default is four for each CPU or GPU.
    max_batch_size
        The largest batch size to try. The default is 64.
    json
        Print JSON.
    """
    logging.getLogger("stoker").addHandler(logging.NullHandler())  # what goes wrong is in the report
    if not input:
        raise ConfigError("Tuning needs requests to send.", "Pass --input FILE_OR_FOLDER, with real ones if you can.")
    goal = Goal(_latency(p99), _size(memory))
    options = Options(goal, minutes * 60, max_workers, max_batch_size, Tolerance(rtol, atol))
    settings = load_settings(PROFILES[as_], file=config, flags=setting_flags(set_, trust_remote_code), serves=False)
    model = one_model(target)
    model = replace(model, handler=handler_of_task(task, model.url))
    destination = yaml_to_write(model) if write else None
    work = _search(settings, model, read_samples(input, content_type), options)
    findings = run_until_signal(work, signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
    written = None
    try:
        if destination and findings.winner:
            set_keys(destination, winning_keys(findings))
            written = str(destination)
    finally:  # minutes of measurement are not lost to a full disk
        if json:
            print(dumps(to_json(findings, written), indent=2))
        else:
            print_findings(findings)
    if findings.winner and not json:
        print(harmless(f"\nWritten to {written}." if written else "\nThese keys go in the model's YAML."))
    return 0 if findings.winner else 1


async def _search(settings: Settings, model: Registration, samples: Sequence[Sample], options: Options) -> Findings:
    with progress_bar("Opening the model") as progress:
        async with Bench.open(settings, model) as bench:
            return await tune_model(bench, samples, options, progress)


def _latency(text: str | None) -> float | None:
    if text is None:
        return None
    found = re.fullmatch(r"(\d{1,9}(?:\.\d*)?|\.\d+)\s*(ms|s)", text.strip().lower())
    if not (found and float(found[1])):
        raise ConfigError(f"--p99 is {text!r}.", "Give a time above zero with its unit, such as 200ms or 1.5s.")
    return float(found[1]) / (1000 if found[2] == "ms" else 1)


def _size(text: str | None) -> int | None:
    try:
        return None if text is None else MEMORY.parse(text) or None
    except ValueError as error:
        raise ConfigError(f"--memory is {text!r}: {error}.") from None
