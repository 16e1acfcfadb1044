"""HTTP load from wrk: each connection sends its next request when it has an answer."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks import peers
from benchmarks.server import PATIENCE, Server
from benchmarks.work import Request

_SCRIPTS = Path(__file__).parent


@dataclass(frozen=True)
class Load:
    requests: int
    seconds: float
    median_ms: float
    p99_ms: float
    refused: int  # answered with a status of 400 or more
    broken: int  # not answered

    @property
    def rate(self) -> float:
        return self.requests / self.seconds


def run(server: Server, request: Request, seconds: int, connections: int, paths: Sequence[str] = ()) -> Load:
    body = server.folder / "body"
    body.write_bytes(request.body)
    prefix = ("env", "SEVERAL_PATHS=1") if paths else ()
    return _wrk(server, request, "wrk.lua", seconds, connections, [body, request.content_type, *paths], prefix)


def each_once(server: Server, request: Request, bodies: Sequence[bytes], connections: int = 64) -> Load:
    """Sends each of `bodies` in place of the request's own, and ends at the last answer. Nothing may fail.

    Every contender does the same work. A run that ended by the clock would favour a server that leaves the costly
    requests for last, and would not count the batches that are under way.
    """
    server.check(request)
    files = [server.folder / f"body-{number}" for number in range(len(bodies))]
    for file, body in zip(files, bodies, strict=True):
        file.write_bytes(body)
    load = _wrk(server, request, "wrk_each.lua", PATIENCE, connections, [request.content_type, *files])
    # A server may close a connection that has nothing left to send, which wrk counts as broken.
    if load.refused or load.requests != len(bodies):
        raise server.error(f"of {len(bodies)} requests, {load.requests} were answered and {load.refused} refused")
    server.check(request)
    return load


def checked(server: Server, request: Request, seconds: int, connections: int = 32, paths: Sequence[str] = ()) -> Load:
    """A run in which nothing failed, with a right answer before and after it."""
    server.check(request)
    load = run(server, request, seconds, connections, paths)
    if not load.requests:  # a slow model on a busy machine; zero would be no figure
        load = run(server, request, 10 * seconds, connections, paths)
    if not load.requests:
        raise server.error(f"under load, nothing was answered in {load.seconds:.0f} s")
    if load.refused or load.broken:
        raise server.error(f"under load, {load.refused} requests were refused and {load.broken} got no answer")
    # This waits behind whatever is still queued, so the next server has the cores to itself.
    server.check(request)
    return load


def _wrk(
    server: Server,
    request: Request,
    script: str,
    seconds: int,
    connections: int,
    arguments: Sequence[str | Path],
    prefix: Sequence[str] = (),
) -> Load:
    whole_script = server.folder / script
    whole_script.write_text((_SCRIPTS / script).read_text() + (_SCRIPTS / "wrk_summary.lua").read_text())
    output = peers.run(
        *prefix,
        *("wrk", "-t1", f"-c{connections}", f"-d{seconds}s", f"--timeout={PATIENCE}s", "-s", whole_script),
        *(f"--header={name}: {value}" for name, value in request.headers.items()),
        f"http://127.0.0.1:{server.ports.inference}{request.path}",
        *("--", *arguments),
    )
    return Load(**json.loads(output.splitlines()[-1]))
