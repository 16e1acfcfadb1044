"""Calls the first listed model's handler with no server. Each line of input orders one run, and gets one line."""
# mypy: disable-error-code="import-not-found"

import json
import sys
import time

import torch
from entry_point import listed_models, load

handle = load(listed_models()[0])
for line in sys.stdin:
    order = json.loads(line)
    torch.set_num_threads(order["threads"])
    bodies, answered, began = [order["body"]], 0, time.perf_counter()
    while not answered or time.perf_counter() - began < order["seconds"]:
        answers = handle(bodies)
        answered += len(answers)
    print(json.dumps({"rate": answered / (time.perf_counter() - began), "answers": answers}), flush=True)
