"""`stoker ray`."""

import contextlib
import importlib.util
import signal
import threading
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter, validators

from stoker.adapters.ray.local_cluster import keep_private
from stoker.cli.flags import ConfigFlag, Positive, SetFlag, setting_flags
from stoker.config.addresses import Address
from stoker.config.load import load_settings
from stoker.config.settings import Profile, Settings
from stoker.domain.errors import ConfigError

app = App(name="ray", help="Serve models on a Ray cluster.")


@app.command
def serve(
    *targets: str,
    address: str | None = None,
    replicas: Positive = None,
    host: str | None = None,
    port: Annotated[int | None, Parameter(validator=validators.Number(gte=1, lte=65535))] = None,
    config: ConfigFlag = None,
    set_: SetFlag = None,
) -> None:
    """Serve models with Ray Serve.

    Example: `stoker ray serve model_store --address auto --replicas 4`

    Parameters
    ----------
    targets
        An archive, a model folder, or a folder of those. Write NAME=TARGET to choose the model's name.
    address
        A running cluster, as HOST:PORT or auto. The command ends once the models are serving. Run it again to deploy
        new ones. Without this flag, the command starts Ray on this machine and runs until Ctrl-C.
    replicas
        The number of replicas of each model. By default, what the model's YAML says, or one.
    host
        The address that the head node listens on. The default is 127.0.0.1.
    port
        The port for predictions. The default is 8080.
    """
    settings = _settings(config, setting_flags(set_), host, port)
    _prepare_ray(is_local=not address)
    from stoker.adapters.http.server.listener import bind
    from stoker.adapters.ray import driver
    from stoker.adapters.ray.application import packed_models

    if not address:  # Ray would take its time to find the port taken, and then try for ever
        bind(settings.inference_address, "--port").close()
    for _, text in settings.messages:
        _say(text)
    with contextlib.ExitStack() as stack:
        with packed_models(targets, settings, replicas) as packed:
            plan = [planned for planned, _ in packed]
            stack.enter_context(driver.joined(address) if address else driver.local_ray(plan))
            if not address:
                signal.signal(signal.SIGTERM, signal.default_int_handler)  # in place of Ray's, which does not drain
                stack.callback(driver.stop)
            listening = driver.deploy(packed, settings, _say)
        for planned in plan:
            least, most = planned.replica_range
            count = f"{least} to {most} replicas" if least < most else f"{least} replica{'s' * (least != 1)}"
            path = planned.name if planned.is_default else f"{planned.name}/{planned.version}"
            _say(f"{planned.name} {planned.version} is served by {count}: {listening}/predictions/{path}")
        if not address:
            with contextlib.suppress(KeyboardInterrupt):
                threading.Event().wait()
            _say("Finishing the requests in flight, then stopping.")


@app.command
def stop(*, address: str = "auto") -> None:
    """Remove the models that `stoker ray serve` deployed to a cluster. The cluster keeps running.

    Parameters
    ----------
    address
        The cluster: HOST:PORT, or auto (the default).
    """
    _prepare_ray(is_local=False)
    from stoker.adapters.ray import driver

    with driver.joined(address):
        _say("Stopped." if driver.stop() else "Nothing was deployed.")


def _settings(config: Path | None, flags: dict[str, str], host: str | None, port: int | None) -> Settings:
    settings = load_settings(Profile.STOKER, file=config, flags=flags)
    given = settings.inference_address
    if given.scheme != "http":
        raise ConfigError(f"On Ray, inference_address must be an http address, not {given}.")
    return replace(settings, inference_address=Address("http", (host or given.host).strip("[]"), port or given.port))


def _prepare_ray(is_local: bool) -> None:
    if not all(map(importlib.util.find_spec, ("ray", "fastapi"))):  # a plain `ray` lacks what Serve needs
        raise ConfigError("Ray Serve is not installed.", "Install it with: pip install 'ray[serve]'")
    keep_private(is_local)


def _say(text: str) -> None:
    print(text, flush=True)
