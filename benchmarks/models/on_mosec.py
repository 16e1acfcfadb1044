"""Serves the listed models with mosec."""
# mypy: disable-error-code="import-not-found, misc"

import json
import os
from typing import Any

from entry_point import listed_models, load
from mosec import Runtime, Server, Worker

BINARY = ("length", "resnet")  # the models whose bodies are not JSON


class Handler(Worker):
    def __init__(self) -> None:
        super().__init__()
        model = json.loads(os.environ["MODEL"])
        self.handle, self.batched, self.raw = load(model), "batchSize" in model, model["name"] in BINARY

    def deserialize(self, data: bytes) -> Any:
        return data if self.raw else json.loads(data)

    def forward(self, data: Any) -> Any:
        return self.handle(data) if self.batched else self.handle([data])[0]


if __name__ == "__main__":
    server, routes = Server(), {}
    for model in listed_models():
        batching = {"max_batch_size": model.get("batchSize", 1), "max_wait_time": model.get("maxBatchDelay", 10)}
        count = model.get("minWorkers", 1)
        runtime = Runtime(Handler, num=count, env=[{"MODEL": json.dumps(model)}] * count, **batching)
        routes[f"/predictions/{model['name']}"] = [runtime]
    server.register_runtime(routes)
    server.run()
