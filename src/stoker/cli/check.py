"""The command line of `stoker check`."""

import asyncio
import logging
import signal
from collections.abc import Sequence
from dataclasses import replace
from json import dumps
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from stoker.check.answers import Sample
from stoker.check.harness import Harness
from stoker.check.model import check_model
from stoker.check.properties import check_properties
from stoker.check.repeats import FEWEST_REPEATS
from stoker.check.report import Finding, Report, passes, print_reports, to_json
from stoker.check.samples import read_samples
from stoker.cli.flags import (
    PROFILES,
    AsFlag,
    ConfigFlag,
    ContentTypeFlag,
    Positive,
    SetFlag,
    TaskFlag,
    TrustRemoteCodeFlag,
    setting_flags,
)
from stoker.cli.interrupts import run_until_signal
from stoker.config.load import load_settings
from stoker.config.settings import Settings
from stoker.domain.errors import ConfigError, StokerError
from stoker.domain.spec import Registration
from stoker.engine.process.torchrun import rank_count
from stoker.store.hub import download_progress
from stoker.store.targets import expand_target
from stoker.system import processes
from stoker.system.old_servers import find_old_server
from stoker.telemetry.terminal import progress


def check(
    target: str,
    /,
    *,
    input: Annotated[list[Path] | None, Parameter(alias="-i", json_list=False)] = None,
    content_type: ContentTypeFlag = None,
    repeat: Annotated[int | None, Parameter(validator=validators.Number(gte=FEWEST_REPEATS))] = None,
    batch_size: Positive = None,
    task: TaskFlag = None,
    trust_remote_code: TrustRemoteCodeFlag = False,
    config: ConfigFlag = None,
    set_: SetFlag = None,
    as_: AsFlag = "stoker",
    strict: bool = False,
    json: bool = False,
    pdb: bool = False,
) -> int:
    """Test a model for common faults, or a config file for mistakes.

    It loads the model in a real worker and opens no port. It exits with 1 if a check fails.

    Examples: `stoker check resnet.mar --input cat.jpg`, `stoker check config.properties --as torchserve`

    Parameters
    ----------
    target
        A model, named as for `stoker serve`, or a .properties file.
    input
        A file with one request's body, or a folder of such files. The checks of answers, leaks, batches and
        preload_model need it. Can be repeated.
    repeat
        How many requests the leak check sends. By default 400, or as many as take five seconds.
    batch_size
        The batch size that the model will be served with.
    strict
        Fail on warnings too.
    json
        Print JSON.
    pdb
        Run the handler on this terminal, where breakpoint() works and an exception opens the debugger.
    """
    logging.getLogger("stoker").addHandler(logging.NullHandler())  # all that it logs is in the report
    is_config = target.endswith((".properties", ".cfg"))
    if pdb and json:
        raise ConfigError("--pdb needs the terminal, so it cannot go with --json.")
    if is_config and (pdb or input):
        raise ConfigError(f"--input and --pdb are for a model. To check one with this file, pass --config {target}.")
    try:
        flags, profile = setting_flags(set_, trust_remote_code), PROFILES[as_]
        if is_config:
            reports = [check_properties(Path(target), profile, flags)]
        else:
            settings = load_settings(profile, file=config, flags=flags, serves=False)
            samples = read_samples(input or (), content_type)
            models = [
                replace(each, pinned={"batch_size": batch_size} if batch_size else {})
                for each in expand_target(target, task)
            ]
            if pdb:
                return run_until_signal(
                    _debug(settings, models, samples, batch_size or 1), signal.SIGTERM, signal.SIGHUP
                )
            reports = run_until_signal(
                _check_all(settings, models, samples, repeat), signal.SIGTERM, signal.SIGHUP, signal.SIGINT
            )
    except StokerError as error:
        if not json:
            raise
        reports = [Report(target, [Finding("usage", "fail", str(error))])]
    if old := find_old_server():
        finding = Finding("installation", "fail" if old.has_commands else "warn", old.message)
        reports.append(Report("This Python environment", [finding]))
    if json:
        print(dumps(to_json(reports, strict), indent=2))
    else:
        print_reports(reports, strict)
    return 0 if passes(reports, strict) else 1


async def _check_all(
    settings: Settings, models: Sequence[Registration], samples: Sequence[Sample], repeat: int | None
) -> list[Report]:
    with progress("Starting") as say, download_progress(say):
        return [await check_model(settings, model, samples, repeat, say) for model in models]


async def _debug(settings: Settings, models: Sequence[Registration], samples: Sequence[Sample], size: int) -> int:
    if len(models) > 1:
        raise ConfigError(f"--pdb takes one model, and this store has {len(models)}.")
    async with Harness.running(settings) as harness:
        await harness.open(models[0])
        if rank_count(harness.tuning):
            raise ConfigError("--pdb runs one process, and this model is a torchrun group.")
        asyncio.get_running_loop().add_signal_handler(signal.SIGINT, lambda: None)  # Ctrl-C is for the debugger
        repeated = [samples[index % len(samples)] for index in range(max(size, len(samples)))] if samples else []
        status, _ = await harness.run_standalone([repeated[at : at + size] for at in range(0, len(repeated), size)])
    if status < 0:
        raise StokerError(f"The handler was ended by {processes.signal_name(-status)}.", "Check it without --pdb.")
    return min(status, 1)
