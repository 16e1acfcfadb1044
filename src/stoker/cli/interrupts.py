"""Runs a command that starts workers of its own, so that an interrupt leaves nothing behind."""

import asyncio
import signal
import sys
from collections.abc import Coroutine
from typing import Any, TypeVar

import uvloop

T = TypeVar("T")


def run_until_signal(work: Coroutine[Any, Any, T], *stop_on: signal.Signals) -> T:
    """A signal ends the workers and clears the scratch folder before it ends this process."""
    received: list[int] = []

    async def guarded() -> T:
        task = asyncio.current_task()

        def stop(number: int) -> None:
            if task and not received:
                received.append(number)
                task.cancel()

        for number in stop_on:
            asyncio.get_running_loop().add_signal_handler(number, stop, number)
        return await work

    try:
        return uvloop.run(guarded())
    except asyncio.CancelledError:
        sys.exit(128 + received[0])
