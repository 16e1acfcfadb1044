"""A model with versions that do well or badly, and clients that keep it under load."""

import threading
from collections import Counter

import requests
from harness import PATIENCE, wait_for

HANDLER = """
import os, time
from ts.handler_utils.utils import send_intermediate_predict_response
from ts.utils.util import PredictionException

kept = []

def handle(batch, context):
    if not batch:
        {load}
        return None
    body = batch[0]["body"]
    if body.get("mistake"):
        raise PredictionException("Send a text.", 400)
    answer = {{"label": "cat", "scores": [0.25, 0.75]}}
    time.sleep({seconds})
    {serve}
    return [answer] * len(batch)
"""
QUICK = {"step_seconds": 0, "step_requests": 20}


def add_version(server, name, version, serve="pass", load="pass", **config):
    """`serve` and `load` are a line of Python each. Gives the archive's name in the store."""
    file = f"{name}.mar" if version == "1.0" else f"{name}_{version}.mar"
    # The first version is far slower, so that no delay on a busy machine makes a later one seem slow.
    source = HANDLER.format(serve=serve, load=load, seconds=0.015 if version == "1.0" else 0)
    return server.add(name, source, config or None, version=version, file=file)


def register_version(server, name, version, workers=1, **options):
    reply = server.register(add_version(server, name, version, **options), initial_workers=workers)
    assert reply.ok, reply.text


def start(server, model, **parameters):
    reply = server.management.post(f"/models/{model}/rollout", params=parameters)
    assert reply.status_code == 202, reply.text


def reach(server, name, *states):
    def status():
        found = server.management.get(f"/rollouts/{name}").json()
        return found.get("state") in states and found

    return wait_for(status, f"the rollout of {name} to be {' or '.join(states)}")


def outcome(server, name):
    return reach(server, name, "promoted", "rolled_back", "cancelled", "compared")


def serving(server, name, **options):
    return server.predict(name, json={}, **options).headers["x-model-version"]


class Load:
    """Clients that each send one request after another. `replies` counts them by version and status."""

    def __init__(self, server, name, clients=4, bodies=({},), patience=PATIENCE):
        self._patience = patience
        self._url, self._bodies = f"{server.inference.url}/predictions/{name}", bodies
        self._seen, self._stop = [], threading.Event()
        self._threads = [threading.Thread(target=self._send) for _ in range(clients)]

    @property
    def replies(self):
        return Counter(self._seen[:])

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        for thread in self._threads:
            thread.join()

    def _send(self):
        with requests.Session() as session:
            session.trust_env = False
            while not self._stop.wait(0.02):  # so that the commands under test get some of the processor
                for body in self._bodies:
                    try:
                        reply = session.post(self._url, json=body, timeout=self._patience)
                        self._seen.append((reply.headers.get("x-model-version"), reply.status_code))
                    except requests.RequestException:
                        self._seen.append((None, "cut"))
