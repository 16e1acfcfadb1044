"""`stoker register`, `stoker scale` and `stoker unregister`."""

import os
import shlex
from collections.abc import Callable
from json import dumps
from typing import Annotated

from cyclopts import Parameter, validators

from stoker.api.client import Client, RequestFailed
from stoker.cli.connecting import HERE, Where, connect
from stoker.domain.errors import ConfigError
from stoker.policy.incident_text import harmless
from stoker.store.pack import MODEL_MANIFEST
from stoker.telemetry.terminal import progress

_NOT_NEGATIVE = Parameter(validator=validators.Number(gte=0, lt=2**31))
_POSITIVE = Parameter(validator=validators.Number(gte=1, lt=2**31))


def register(
    source: str,
    /,
    *,
    name: str | None = None,
    workers: Annotated[int, _NOT_NEGATIVE] = 1,
    batch_size: Annotated[int | None, _POSITIVE] = None,
    no_wait: bool = False,
    json: bool = False,
    where: Where = HERE,
) -> int:
    """Add a model to a running server that has enable_model_api=true.

    Example: `stoker register store/resnet.mar --workers 2`

    Parameters
    ----------
    source
        An archive: its path, its name in the server's store, or its URL.
    name
        The name to serve the model under. By default, the name in the archive.
    workers
        The number of workers. The default is 1. The model's YAML overrides this flag.
    batch_size
        The most requests in one call of the handler.
    no_wait
        Return before the workers have loaded.
    json
        Print the server's reply.
    """
    if where.url is None and os.path.exists(source):
        is_packed = os.path.isfile(os.path.join(source, MODEL_MANIFEST))
        if source.endswith(".py") or (os.path.isdir(source) and not is_packed):
            raise ConfigError(f"{source} is not an archive.", f"Pack it first: stoker archive {shlex.quote(source)}")
        source = os.path.abspath(source)

    def order(client: Client) -> str:
        return client.register(source, name=name, workers=workers, batch_size=batch_size, wait=not no_wait)

    return carry_out(order, "Loading", json, where)


def scale(
    model: str,
    workers: Annotated[int, _NOT_NEGATIVE],
    /,
    *,
    max_workers: Annotated[int | None, _NOT_NEGATIVE] = None,
    no_wait: bool = False,
    json: bool = False,
    where: Where = HERE,
) -> int:
    """Change the number of a model's workers.

    Example: `stoker scale resnet 4`

    Parameters
    ----------
    model
        NAME or NAME/VERSION.
    workers
        How many workers to run.
    max_workers
        The most workers that a model with autoscale may have.
    no_wait
        Return before the workers have loaded or stopped.
    json
        Print the server's reply.
    """

    def order(client: Client) -> str:
        return client.scale(model, workers, max_workers=max_workers, wait=not no_wait)

    return carry_out(order, "Scaling", json, where)


def unregister(model: str, /, *, json: bool = False, where: Where = HERE) -> int:
    """Remove a model, once it has answered the requests that it accepted.

    Example: `stoker unregister resnet/1.0`

    Parameters
    ----------
    model
        NAME or NAME/VERSION.
    json
        Print the server's reply.
    """
    return carry_out(lambda client: client.unregister(model), "Finishing its requests", json, where)


def carry_out(order: Callable[[Client], str], doing: str, json: bool, where: Where) -> int:
    with connect(where) as client:
        try:
            with progress(doing):
                outcome = order(client)
        except RequestFailed as failed:
            if not (json and failed.type):
                raise
            print(failed.content.decode(errors="replace").rstrip())
            return 1
    print(dumps({"status": outcome}, indent=2) if json else harmless(outcome))
    return 0
