"""Serves the listed model as a plain Ray Serve deployment, on a local Ray that is started as Stoker's is."""
# mypy: disable-error-code="import-not-found, misc"

import asyncio
import sys
import threading
from typing import Any

from entry_point import listed_models, load
from starlette.requests import Request

from stoker.adapters.ray.local_cluster import keep_private


class Plain:
    def __init__(self, model: dict[str, Any]) -> None:
        from stoker.adapters.ray.internals import keep_replica_on_loopback  # it imports Ray, which must wait

        keep_replica_on_loopback()
        self.handle, self.turn = load(model), asyncio.Lock()

    async def __call__(self, request: Request) -> Any:
        body = await request.json()
        async with self.turn:  # one request at a time, as in a worker of Stoker's
            return (await asyncio.to_thread(self.handle, [body]))[0]


if __name__ == "__main__":
    keep_private(is_local=True)
    import entry_point
    from ray import cloudpickle, serve

    from stoker.adapters.ray.driver import local_ray

    cloudpickle.register_pickle_by_value(entry_point)
    [model] = listed_models()
    with local_ray([]):
        serve.start("HeadOnly", {"host": "127.0.0.1", "port": int(sys.argv[-1])})
        # Like Stoker's, a replica takes its next requests while it is busy, and so never waits for one.
        options = {**model["ray"], "max_ongoing_requests": 6, "ray_actor_options": {"num_cpus": 0}}
        serve.run(serve.deployment(Plain, **options).bind(model))
        print("It is served by all its replicas.", flush=True)
        threading.Event().wait()
