"""A worker's life: attach to the front, load the handler, serve, end."""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import gc
import io
import logging
import os
import socket
import sys
import threading
from typing import NoReturn

from stoker.wire import frames, page
from stoker.wire.orders import ImportLibraries
from stoker.wire.reports import Exiting, ImportRefused, Loaded, LoadFailed, Notice, ThreadFailed
from stoker.worker import forking, heap
from stoker.worker.batch import Service
from stoker.worker.channel import Channel, attach
from stoker.worker.diagnostics import census, evidence, shared_files
from stoker.worker.event_loop import event_loop
from stoker.worker.loading import load_handler
from stoker.worker.serving import serve_concurrently, serve_in_turn
from stoker.worker.sharing import weights
from stoker.worker.template import fork_on_request
from stoker.worker.warm import libraries
from stoker.worker.warm.conditions import take_mark


def main(arguments: list[str]) -> NoReturn:
    """`arguments` are the numbers of the descriptors; or, under torchrun, the socket at which to get them."""
    descriptors = _fetch(arguments[0]) if len(arguments) == 1 else page.Descriptors(*map(int, arguments))
    channel, slots = Channel(descriptors.channel), attach(descriptors)
    # A crash of the handler's own child is not this worker's.
    os.register_at_fork(after_in_child=faulthandler.disable)
    _set_up_output()
    order, is_warm = channel.receive(), False
    while isinstance(order, ImportLibraries):
        outcome = libraries.import_libraries(order)
        _flush()
        channel.report(outcome)
        if isinstance(outcome, ImportRefused):
            os._exit(0)
        descriptors, slots = _fork_until_child(channel, descriptors)
        order, is_warm = channel.receive(), True
    if order is None:
        _end(0)
    if is_warm:
        libraries.become_a_worker(order.model_dir)
    if order.mark:
        take_mark(*order.mark)

    _report_failing_threads(channel, order.model_dir)
    if order.concurrent:
        event_loop()
    own_descriptors = forking.snapshot() if order.preload else None
    inherited = gc.get_freeze_count()
    try:
        with heap.separate_mappings() if order.weights_dir else contextlib.nullcontext():
            service = load_handler(order, channel, slots, is_warm)
    except BaseException as error:  # argparse in a handler raises SystemExit
        _flush()
        channel.report(LoadFailed(evidence.capture(error, order.model_dir)))
        _end(1)
    if order.weights_dir:
        for report in filter(None, weights.share_weights(order.weights_dir, order.weights_obstacle, inherited)):
            channel.report(report)
    roots = service.api.roots()
    baseline = census.take_baseline(roots, order.model_dir)
    if samples := service.api.take_metrics():
        channel.send(frames.metrics_frame(samples))
    if order.preload:
        _become_template(service, channel, descriptors, own_descriptors)
    channel.report(Loaded(schema=service.api.schema()))
    shared_files.report_new_files(channel.report)

    serve = serve_concurrently if order.concurrent else serve_in_turn
    try:
        serve(service, channel, lambda: census.take_census(roots, order.model_dir, baseline))
    except BaseException as error:
        with contextlib.suppress(OSError):
            channel.report(Exiting(evidence.capture(error, order.model_dir)))
        _end(_exit_code(error))
    _end(0)


def _report_failing_threads(channel: Channel, model_dir: str) -> None:
    """Nobody else would hear of it: a model whose loading thread died would only fail later, and for another reason."""
    print_traceback = threading.excepthook

    def report(failure: threading.ExceptHookArgs) -> None:
        print_traceback(failure)
        if failure.exc_value and not isinstance(failure.exc_value, SystemExit):
            trouble = evidence.capture(failure.exc_value, model_dir)
            trouble.facts["thread"] = failure.thread.name[:200] if failure.thread else ""
            with contextlib.suppress(OSError):
                channel.report(ThreadFailed(trouble))

    threading.excepthook = report


def _become_template(
    service: Service, channel: Channel, descriptors: page.Descriptors, own_descriptors: object
) -> None:
    """Returns in each forked worker, or at once if this process must serve by itself."""
    shared_loop = "an async handler's event loop cannot be shared" if service.order.concurrent else None
    obstacle = shared_loop or forking.obstacle(own_descriptors)
    if obstacle:
        channel.report(Notice("preload", f"preload_model is not used, and each worker loads: {obstacle}"))
        return
    forking.prepare()
    channel.report(Loaded(is_template=True, schema=service.api.schema()))
    _, service.slots = _fork_until_child(channel, descriptors)
    service.slots[page.STAGE] = page.IMPORTED
    forking.after_fork(int(os.environ.get("OMP_NUM_THREADS", "1").partition(",")[0] or 1))


def _fork_until_child(channel: Channel, own: page.Descriptors) -> tuple[page.Descriptors, memoryview]:
    """Returns in each forked process, with its descriptors and its page. The template itself ends here."""
    descriptors = fork_on_request(channel)
    if descriptors is None:
        _end(0)
    channel.connect(descriptors.channel)
    slots = attach(descriptors)
    os.close(own.page)
    os.close(own.lifeline)
    return descriptors, slots


def _fetch(address: str) -> page.Descriptors:
    """torchrun passes on no descriptors and no exit status, so each rank is forked from a stand-in that does."""
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    connection.sendall(b"%8d" % int(os.environ["LOCAL_RANK"]))
    descriptors = fork_on_request(Channel(connection.detach()))
    if descriptors is None:
        _end(0)
    return descriptors


def _set_up_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True, encoding="utf-8", errors="backslashreplace")
    logging.basicConfig(stream=sys.stdout, format="%(message)s", level=logging.INFO)


def _exit_code(error: BaseException) -> int:
    code = error.code if isinstance(error, SystemExit) else 1
    return code & 0xFF if isinstance(code, int) else int(code is not None)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def _end(code: int) -> NoReturn:
    """Runs the handler's exit functions, but waits neither for its threads nor for a slow teardown."""
    try:
        # The interpreter ends process pools first too, or multiprocessing's exit function would wait for them for ever.
        if end_pools := getattr(sys.modules.get("concurrent.futures.process"), "_python_exit", None):
            end_pools()
        atexit._run_exitfuncs()
        _flush()
    finally:
        os._exit(code)
