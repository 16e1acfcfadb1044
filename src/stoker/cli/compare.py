"""`stoker compare`: do two models, or two servers, answer alike?"""

import logging
import signal
from collections.abc import Iterator, Sequence
from json import dumps
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from stoker.check import compare as runs
from stoker.check.captured import CapturedRequest, one_model
from stoker.check.comparison_report import print_comparison, to_json
from stoker.check.samples import read_samples
from stoker.check.sides import Input, LocalSide, RemoteSide, Side, route_of
from stoker.cli.captured import captured, is_incident_id
from stoker.cli.connecting import find_key
from stoker.cli.flags import (
    PROFILES,
    AsFlag,
    AtolFlag,
    ConfigFlag,
    ContentTypeFlag,
    RtolFlag,
    SetFlag,
    TaskFlag,
    setting_flags,
)
from stoker.cli.inconclusive import INCONCLUSIVE, read_header, refusing
from stoker.cli.interrupts import run_until_signal
from stoker.cli.running import journal_folder
from stoker.config.load import load_settings
from stoker.domain.capture import Capture
from stoker.domain.errors import ConfigError
from stoker.policy.differences import USUAL_TOLERANCE, Tolerance
from stoker.store.captures import is_capture, read_capture
from stoker.store.hub import download_progress
from stoker.store.targets import ARCHIVE_SUFFIXES
from stoker.telemetry.terminal import progress

_EXIT_CODES = {"same": 0, "varies": 0, "differs": 1, "unknown": INCONCLUSIVE}


def compare(
    old: str,
    new: str,
    /,
    *,
    input: Annotated[list[Path] | None, Parameter(alias="-i", json_list=False)] = None,
    content_type: ContentTypeFlag = None,
    header: Annotated[list[str] | None, Parameter(alias="-H", json_list=False)] = None,
    repeat: Annotated[int, Parameter(validator=validators.Number(gte=1))] = 3,
    rtol: RtolFlag = USUAL_TOLERANCE.relative,
    atol: AtolFlag = USUAL_TOLERANCE.absolute,
    timeout: Annotated[float, Parameter(validator=validators.Number(gt=0))] = 150,
    old_key_file: Path | None = None,
    new_key_file: Path | None = None,
    task: TaskFlag = None,
    config: ConfigFlag = None,
    set_: SetFlag = None,
    as_: AsFlag = "stoker",
    json: bool = False,
) -> int:
    """Send the same requests to two models or servers, and report how answers, latency and memory differ.

    Exits with 0 if the answers are the same, with 1 if some differ, and with 2 if some could not be compared.

    --config, --set and --as apply only to a side that is not a URL.

    Example: `stoker compare http://127.0.0.1:8080/predictions/resnet resnet.mar --input images/`

    Parameters
    ----------
    old
        A handler, folder, archive or hf:// model, or the prediction URL of any running server.
    new
        The model or server that is to replace the old one, named in the same way.
    input
        A file with one request's body, a folder of such files, a capture file, or the id of an incident whose
        requests were captured. Can be repeated.
    header
        A header to send to both sides, as 'NAME: VALUE'. Can be repeated.
    repeat
        How many times each side gets each input. The default is 3. If the answers differ, the old side gets that
        input 8 more times, to show whether its own answers vary.
    timeout
        How many seconds to wait for a URL's answer. The default is 150.
    old_key_file
        The key file of the old side's server. Without it, the key comes from STOKER_INFERENCE_TOKEN or, for a server
        on this machine, from ./key_file.json.
    new_key_file
        The key file of the new side's server, with the same defaults.
    json
        Print JSON.
    """
    logging.getLogger("stoker").addHandler(logging.NullHandler())  # all that it logs is in the report
    with refusing(json):
        if not input:
            raise ConfigError("There is nothing to compare the answers on.", "Pass --input FILE_OR_FOLDER.")
        headers, flags = list(map(read_header, header or ())), setting_flags(set_)
        if any(name.lower() == b"content-type" for name, _ in headers):
            raise ConfigError("Give the inputs' type with --content-type, not with --header.")

        def side(place: str, key_file: Path | None, flag: str) -> Side:
            if _is_prediction_url(place):
                key, doubt = find_key(place, key_file, "inference")
                return RemoteSide(place, headers, key, doubt.replace("--key-file", flag), timeout)
            settings = load_settings(PROFILES[as_], file=config, flags=flags, serves=False)
            route = "".join(route_of(other) for other in (old, new) if _is_prediction_url(other))
            return LocalSide(settings, one_model(place, task), headers, route)

        sides = side(old, old_key_file, "--old-key-file"), side(new, new_key_file, "--new-key-file")
        inputs = list(_inputs(input, content_type, config))
        with progress("Starting") as say, download_progress(say):
            work = runs.compare(*sides, inputs, repeat, Tolerance(rtol, atol), say)
            comparison = run_until_signal(work, signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
    if json:
        print(dumps(to_json(comparison, sides), indent=2))
    else:
        print_comparison(comparison, sides)
    return _EXIT_CODES[comparison.verdict]


def _is_prediction_url(place: str) -> bool:
    """Any other URL is that of an archive to download."""
    is_web = place.lower().startswith(("http://", "https://"))
    path = place.partition("?")[0]
    return is_web and ("/predictions/" in path or not path.endswith(ARCHIVE_SUFFIXES))


def _inputs(paths: Sequence[Path], content_type: str | None, config: Path | None) -> Iterator[Input]:
    for path in paths:
        if is_incident_id(str(path)) and not path.exists():
            yield from _requests_in(captured(str(path), journal_folder(config, None)), str(path))
            continue
        for sample in read_samples([path], content_type):
            if is_capture(sample.content):
                yield from _requests_in(read_capture(Path(sample.name)), sample.name)
            else:
                yield sample


def _requests_in(capture: Capture, source: str) -> list[CapturedRequest]:
    calls = {call.id: call for batch in capture.batches for call in batch}  # one that was run again is there twice
    return [CapturedRequest(f"{source}, request {id}", call) for id, call in calls.items()]
