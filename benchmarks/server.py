"""One running server, seen from outside."""

import http.client
import itertools
import json
import os
import random
import signal
import socket
import subprocess
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import psutil

from benchmarks import launch
from benchmarks.errors import BenchmarkError
from benchmarks.work import Model, Request

PATIENCE = 300  # seconds
_PORTS = itertools.count(random.randrange(20_000, 30_000))


class Server:
    def __init__(self, setup: launch.Setup, folder: Path) -> None:
        self.setup, self.name, self.folder = setup, setup.server, folder
        self.ports = launch.Ports(*_free_ports(len(launch.Ports._fields)))
        command = launch.command(setup, folder, self.ports)
        with open(folder / "console.txt", "wb") as console:
            self.started = time.perf_counter()
            self.process = psutil.Popen(
                command,
                cwd=folder,
                env=launch.environment(setup, folder),
                stdin=subprocess.DEVNULL,
                stdout=console,
                stderr=console,
                start_new_session=True,
            )

    def error(self, what: str) -> BenchmarkError:
        return BenchmarkError(f"{self.name}: {what}. Its output is in {self.folder / 'console.txt'}.")

    def connect(self, port: int | None = None) -> http.client.HTTPConnection:
        return http.client.HTTPConnection("127.0.0.1", port or self.ports.inference, timeout=PATIENCE)

    def ask(self, request: Request) -> tuple[int, bytes]:
        with closing(self.connect()) as connection:
            return exchange(connection, request)

    def answer(self, request: Request) -> tuple[int, bytes]:
        """As `ask`, where no answer is a failure of the benchmark."""
        try:
            return self.ask(request)
        except (OSError, http.client.HTTPException) as error:
            raise self.error(f"{request.path} failed with {error!r}") from None

    def check(self, request: Request) -> None:
        """Raises unless the server answers rightly."""
        self.judge(request, *self.answer(request))

    def judge(self, request: Request, status: int, body: bytes) -> None:
        with suppress(ValueError, LookupError, TypeError):
            if status == 200 and request.is_right(request.read(body)):
                return
        raise self.error(f"{request.path} gave a wrong answer, {status} {body[:300]!r}")

    def wait_for_answer(self, request: Request) -> None:
        def answered() -> bool:
            status, body = self.ask(request)
            if status == 200:
                self.judge(request, status, body)
            return status == 200

        self.wait_until(answered, f"an answer from {request.path}", every=0.01)

    def wait_until(self, condition: Callable[[], bool], what: str, every: float = 0.2) -> None:
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            if self.process.poll() is not None:
                raise self.error(f"it exited with {self.process.returncode} before {what}")
            with suppress(OSError, http.client.HTTPException):
                if condition():
                    return
            time.sleep(every)
        raise self.error(f"{PATIENCE} s passed without {what}")

    def manage(self, method: str, path: str) -> Any:
        try:
            with closing(self.connect(self.ports.management)) as connection:
                connection.request(method, path)
                reply = connection.getresponse()
                body = reply.read()
        except (OSError, http.client.HTTPException) as error:
            raise self.error(f"{method} {path} failed with {error!r}") from None
        if reply.status >= 300:
            raise self.error(f"{method} {path} gave {reply.status} {body[:300]!r}")
        return json.loads(body)

    def register(self, model: Model, workers: int) -> None:
        archive = model.pack(self.folder / "store")
        self.manage("POST", f"/models?url={archive}&initial_workers={workers}&synchronous=true")

    def unregister(self, model: Model) -> None:
        self.manage("DELETE", f"/models/{model.name}")

    def scale(self, model: str, workers: int) -> None:
        self.manage("PUT", f"/models/{model}?min_worker={workers}&max_worker={workers}&synchronous=true")

    def workers(self, model: str) -> list[psutil.Process]:
        """Those that are ready."""
        described = self.manage("GET", f"/models/{model}")[0]["workers"]
        ready = {worker["pid"] for worker in described if worker["status"] == "READY"}
        return [process for process in self.process.children(recursive=True) if process.pid in ready]

    def is_loaded(self, model: str) -> bool:
        return bool(len(self.workers(model)) >= self.manage("GET", f"/models/{model}")[0]["minWorkers"])

    def wait_for_workers(self, model: str, count: int) -> list[psutil.Process]:
        self.wait_until(lambda: len(self.workers(model)) == count, f"{count} ready workers of {model}")
        return self.workers(model)

    def pss_megabytes(self) -> float:
        """Of all its processes, less the script that only waits for a JVM."""
        processes = self.process.children(recursive=True)
        if self.name not in launch.JVM_SERVERS:
            processes.append(self.process)
        total = 0
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                total += process.memory_full_info().pss
        return total / 2**20

    def signal_all(self, number: signal.Signals) -> None:
        for process in [self.process, *self.process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def stop(self) -> None:
        if self.process.poll() is None:
            self.signal_all(signal.SIGKILL)
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)  # what it left behind, if it ended by itself
        self.process.wait()


def exchange(connection: http.client.HTTPConnection, request: Request) -> tuple[int, bytes]:
    connection.request("POST", request.path, request.body, {"Content-Type": request.content_type, **request.headers})
    reply = connection.getresponse()
    return reply.status, reply.read()


def _free_ports(count: int) -> list[int]:
    """Not the kernel's choice, since MMS takes no port above 32767."""
    found: list[int] = []
    while len(found) < count:
        with suppress(OSError), socket.create_server(("127.0.0.1", port := next(_PORTS))):
            found.append(port)
    return found
