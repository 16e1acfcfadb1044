"""The one event loop of a worker, so that what `initialize` binds to it still works in `handle`."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop


@functools.cache
def event_loop() -> AbstractEventLoop:
    import asyncio  # most handlers never need it

    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    return loop


def resolve(outcome: Any) -> Any:
    """What a handler's function returned or, if that must be awaited, its result."""
    return event_loop().run_until_complete(uncancelled(outcome)) if hasattr(outcome, "__await__") else outcome


async def uncancelled(awaitable: Any) -> Any:
    """For work that the worker never cancels. A CancelledError is no Exception, so it would end the process."""
    import asyncio

    try:
        return await awaitable
    except asyncio.CancelledError as error:
        raise RuntimeError("The handler awaited a task that was cancelled.") from error
