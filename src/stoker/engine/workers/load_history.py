"""How a model's loads have gone, and so when the next may start."""

from stoker.domain.incident import Incident
from stoker.engine.clock import Clock
from stoker.policy import retry

_FAILURES_KEPT = 16
_SLACK_SECONDS = 5


class LoadHistory:
    """Owns the unbroken run of failed loads, and the duration of the last load that worked."""

    def __init__(self, retry_seconds: float, clock: Clock) -> None:
        self.seconds: float | None = None  # None until a worker has loaded
        self.incident: Incident | None = None  # of the latest load, if it failed
        self.has_failed = False  # it was given up, and no load has worked since
        self._retry_seconds, self._clock = retry_seconds, clock
        self._failures: list[retry.LoadFailure] = []

    @property
    def last_worked(self) -> bool:
        return self.seconds is not None and self.incident is None

    @property
    def is_first_try(self) -> bool:
        return not self._failures

    @property
    def is_given_up(self) -> bool:
        """It is tried only now and then, so no call should wait for it."""
        return retry.has_failed(self._failures, self._retry_seconds)

    @property
    def has_failed_for_too_long(self) -> bool:
        return bool(self._failures) and self._clock() - self._failures[0].at >= self._retry_seconds

    @property
    def usual_wait(self) -> float:
        """The longest that a load takes when nothing is wrong with it."""
        return 0.0 if self.seconds is None else 2 * self.seconds + _SLACK_SECONDS

    @property
    def seconds_until_next(self) -> float:
        return max(0.0, retry.next_load_at(self._failures, self._retry_seconds) - self._clock())

    def worked(self, seconds: float) -> None:
        self._failures.clear()
        self.seconds, self.incident, self.has_failed = seconds, None, False

    def failed(self, incident: Incident, attempts: int = 1) -> None:
        self._failures += [retry.LoadFailure.of(incident, self._clock())] * attempts
        del self._failures[1:-_FAILURES_KEPT]  # the first one says how long this has gone on
        self.incident = incident
        self.has_failed |= self.is_given_up

    def try_again_now(self) -> None:
        self._failures.clear()
