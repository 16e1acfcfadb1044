"""What the engine tells logs and metrics. Every method runs on the event loop and must not block."""

from collections.abc import Callable, Sequence

from stoker.domain.call import Call
from stoker.domain.errors import CallFailed
from stoker.domain.incident import Incident
from stoker.wire.orders import DeclaredMetric, MetricSample


class Observer:
    """Owns nothing and ignores everything. The engine's own messages go through `logging`, under the name `stoker`."""

    # The model metrics that handlers can look up by name.
    declared_metrics: Sequence[DeclaredMetric] = ()

    # If set, it is given each call as it arrives. What it returns is given the seconds in the queue, the seconds
    # in all and the failure, when the call ends.
    trace: Callable[[Call], Callable[[float, float, CallFailed | None], None]] | None = None

    def call_ended(
        self, model: str, version: str | None, queue_seconds: float, total_seconds: float, served_by: str, problem: str
    ) -> None:
        """A call to a registered model was answered, failed or refused.

        `version` is the one that the client named, and `served_by` the one that got the call. `problem` is empty for an
        answer below 400. Otherwise it is a Failure's name in lower case, "status_404" or the like, or "client_left".
        """

    def copy_ended(self, model: str, served_by: str, total_seconds: float, problem: str) -> None:
        """A shadow's copy of a call ended. It tells of its version, but is no traffic of the model."""

    def request_refused(self, model: str, served_by: str, problem: str) -> None:
        """A request was refused before a model got it as a call. The names are empty if it had named no model yet."""

    def batch_served(
        self, model: str, request_ids: Sequence[str], handler_seconds: float, worker_seconds: float
    ) -> None:
        """A handler answered a batch. `worker_seconds` runs from handing it over to having the answer."""

    def handler_measured(self, model: str, samples: Sequence[MetricSample]) -> None:
        """A handler used `context.metrics`."""

    def worker_loaded(self, worker: str, seconds: float) -> None:
        """`worker` is a name such as W-9000-model_1.0."""

    def worker_printed(self, worker: str, stream: str, lines: Sequence[str]) -> None:
        """`stream` is stdout or stderr. The lines have no line ends, and may hold any other character."""

    def incident_seen(self, incident: Incident) -> None:
        """Called for the first time and for every repeat."""

    def model_removed(self, model: str) -> None:
        """The last version of a model was unregistered."""
