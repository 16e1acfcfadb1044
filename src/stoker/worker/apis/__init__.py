"""The ways in which a handler can be written. `protocol` says what each must offer.

A model's load order names TorchServe's or MMS's. That one imports the handler, and gives way if it is a typed one.
"""

from __future__ import annotations

from collections.abc import Callable

from stoker.wire.orders import Load
from stoker.worker.apis.protocol import HandlerApi, ServerApi
from stoker.worker.apis.typed.entry import typed_entry


def api_class(name: str) -> Callable[[Load], ServerApi]:
    """Imports only the API that is asked for."""
    if name == "ts":
        from stoker.worker.apis.torchserve import TorchServeApi

        return TorchServeApi
    if name == "mms":
        from stoker.worker.apis.mms import MmsApi

        return MmsApi
    raise ValueError(f"There is no handler API named {name!r}.")


def import_handler(api: ServerApi, order: Load) -> HandlerApi:
    """Gives the API that the handler turns out to be written for."""
    entry = typed_entry(api.import_handler(), order.handler)
    if entry is None:
        return api
    from stoker.worker.apis.typed.api import TypedApi

    return TypedApi(order, entry, api.context)
