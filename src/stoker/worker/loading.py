"""The steps of a load that every handler API shares."""

from __future__ import annotations

import os
import sys

from stoker.wire import page
from stoker.wire.orders import Load
from stoker.worker import importer
from stoker.worker.apis import api_class, import_handler
from stoker.worker.batch import Service
from stoker.worker.channel import Sender
from stoker.worker.diagnostics import gpu_probe
from stoker.worker.diagnostics.gpu_memory import GpuGauge
from stoker.worker.pickles import main_classes
from stoker.worker.warm.recorder import recording


def load_handler(order: Load, channel: Sender, slots: memoryview, is_warm: bool = False) -> Service:
    # First, so that no file of the model's can stand in for a module that it imports.
    server_api = api_class(order.handler_api)(order)
    sys.argv = [order.handler.partition(":")[0]]
    os.chdir(order.model_dir)
    importer.extend_path(order)
    model_file = ((order.manifest or {}).get("model") or {}).get("modelFile")
    main_classes.offer_archive_classes(order.model_dir, model_file, channel.report)
    with recording(order, channel, is_warm), gpu_probe.tensor_cores_for_base_handler(order.gpu_id, channel.report):
        api = import_handler(server_api, order)
        slots[page.STAGE] = page.IMPORTED
        with gpu_probe.checking_gpu(order.gpu_id, channel.report):
            api.initialize()
    if order.gpu_id is not None:
        GpuGauge(slots).update()
    return Service(order, api, channel, slots)
