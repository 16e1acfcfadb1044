"""TorchServe's management calls, with their parameters and sentences, for REST and gRPC alike."""

import json
import re
import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple

from stoker.adapters.descriptions import Json, describe_models, listing, rollout_json
from stoker.adapters.errors import Refused, not_allowed
from stoker.adapters.local_users import is_owner, require_owner
from stoker.adapters.parameters import Parameters
from stoker.domain.backend import Backend
from stoker.domain.call import Call
from stoker.domain.errors import BadRequest, CallFailed, Failure
from stoker.domain.rollout import Plan, RolloutStatus
from stoker.domain.spec import Registration
from stoker.domain.status import ModelStatus
from stoker.engine.engine import Engine

PROCESSING = "Processing worker updates..."
_LONGEST_PAGE = 100
_MOST_WORKERS = 10_000
# The parameters of each call. Those that are not strings have their type after a colon.
PAGING = "limit:integer next_page_token:integer"
REGISTERING = (
    "url model_name handler runtime initial_workers:integer synchronous:boolean batch_size:integer "
    "max_batch_delay:integer response_timeout:integer startup_timeout:integer preload_model:boolean s3_sse_kms:boolean"
)
SCALING = "min_worker:integer max_worker:integer synchronous:boolean"
# TorchServe documents number_gpu and timeout, and does nothing with them.
_ALSO_IN_SCALING = ("model_name", "model_version", "number_gpu", "timeout")
ROLLING_OUT = "canary:number shadow:boolean step_seconds:integer step_requests:integer workers:integer"
UNREGISTERING = ("synchronous", "timeout")


class Outcome(NamedTuple):
    """The status of a call that worked, and the sentence that says so."""

    status: int
    text: str


def names_in(parameters: str) -> list[str]:
    return [entry.partition(":")[0] for entry in parameters.split()]


def page_of(entries: Sequence[Json], key: str, given: Parameters) -> Json:
    limit = min(given.at_least("limit", 1) or _LONGEST_PAGE, _LONGEST_PAGE)
    start = given.at_least("next_page_token", 0) or 0
    more = {"nextPageToken": str(start + limit)} if start + limit < len(entries) else {}
    return {**more, key: list(entries[start : start + limit])}


def timeouts_in(given: Parameters) -> Json:
    return _present(**{name: given.at_least(name, 1) for name in ("response_timeout", "startup_timeout")})


def listed_models(backend: Backend) -> list[ModelStatus]:
    """As in TorchServe, an archive that has never been read is not listed."""
    models = (model for model in backend.describe_all() if model.is_default and model.spec.version)
    return [model for model in models if not model.spec.registration.hidden]


def model_listing(backend: Backend, given: Parameters) -> Json:
    return page_of([listing(model) for model in listed_models(backend)], "models", given)


def json_or_text(reply: bytes) -> Any:
    try:
        return json.loads(reply)
    except (ValueError, RecursionError):
        return reply.decode(errors="replace")


class Management:
    """Carries out the management calls on an engine, and words their outcomes."""

    def __init__(self, engine: Engine, in_detail: bool = True) -> None:
        """`in_detail` is false where management shares the public port."""
        self.engine = engine
        self.in_detail = in_detail

    def require_model_api(self) -> None:
        if not self.engine.settings.enable_model_api:
            raise not_allowed("The model API is off. Start the server with enable_model_api=true.")
        require_owner()

    async def register(self, given: Parameters, synchronous: bool = True) -> Outcome:
        self.require_model_api()
        known = (*names_in(REGISTERING), "min_worker", "max_worker")
        if "?" in (given.text("url") or ""):  # any other name may be part of a URL that was pasted without escaping
            given.allow_only(*known)
        else:
            given.refuse_near_misses(*known)
        wait = given.flag("synchronous", synchronous)
        model = await self.engine.register(self._registration(given), wait)
        if model.tuning.min_workers and not wait:
            return Outcome(202, PROCESSING)
        return Outcome(200, self._registered(model))

    async def unregister(self, name: str, version: str | None) -> Outcome:
        self.require_model_api()
        await self.engine.unregister(name, version)
        return Outcome(200, f'Model "{name}" unregistered')

    async def scale(self, name: str, version: str | None, given: Parameters) -> Outcome:
        require_owner()
        known = (*names_in(SCALING), *_ALSO_IN_SCALING)
        if "min_worker" in given:
            given.refuse_near_misses(*known)
        else:  # any other name may have been meant for it, and without it the call scales to one
            given.allow_only(*known)
        version = version or given.text("model_version")
        for parameter, meant in (("model_name", name), ("model_version", version)):
            if given.text(parameter) not in (None, meant):
                raise BadRequest(f"Parameter {parameter} contradicts the path, which says {meant}.")
        least, most = given.number("min_worker"), given.number("max_worker")
        if least is None and "min_worker" in given:  # an unset variable of a script must not stop workers
            raise BadRequest("Parameter min_worker is empty.")
        least = 1 if least is None else _checked_workers(least)
        wait = given.flag("synchronous", False)
        await self.engine.scale(name, version, least, least if most is None else most, wait)
        return Outcome(200, self._scaled(name, version, least)) if wait else Outcome(202, PROCESSING)

    async def set_default(self, name: str, version: str) -> Outcome:
        require_owner()
        await self.engine.set_default(name, version)
        return Outcome(200, f'Default version successfully updated for model "{name}" to "{version}"')

    async def roll_out(self, name: str, version: str, given: Parameters) -> Json:
        require_owner()
        given.allow_only(*names_in(ROLLING_OUT))
        return self._rollout(await self.engine.rollouts.start(name, version, _plan(given)))

    async def roll_back(self, name: str) -> Outcome:
        require_owner()
        return Outcome(200, await self.engine.rollouts.roll_back(name))

    def list_rollouts(self) -> list[Json]:
        return list(map(self._rollout, self.engine.rollouts.statuses()))

    def describe_rollout(self, name: str) -> Json:
        default = self.engine.describe(name).spec.version
        if not (status := self.engine.rollouts.status(name)):
            message = f"Model {name} has had no rollout since the server started."
            raise Refused(404, "RolloutNotFoundException", message, f"Its default version is {default}.")
        return self._rollout(status)

    def list_models(self, given: Parameters) -> Json:
        return model_listing(self.engine, given)

    async def describe(self, name: str, version: str | None, given: Parameters) -> Any:
        models = self.engine.describe_versions(name) if version == "all" else [self.engine.describe(name, version)]
        descriptions = await describe_models(models, self.in_detail and is_owner())
        if given.flag("customized", False):
            require_owner()
            for model, description in zip(models, descriptions, strict=True):
                if (metadata := await self._ask_handler(model)) is not None:
                    description["customizedMetadata"] = metadata
        return descriptions

    def _rollout(self, status: RolloutStatus) -> Json:
        return rollout_json(status, self.in_detail and is_owner())

    def _registration(self, given: Parameters) -> Registration:
        url = given.required("url")
        workers = _initial_workers(given)
        batching: Json = _present(batch_size=given.at_least("batch_size", 1))
        if given.text("max_batch_delay") == "auto":
            batching["max_batch_delay"] = None
        else:
            batching |= _present(max_batch_delay=given.at_least("max_batch_delay", 0))
        return Registration(
            url,
            given.text("model_name"),
            given.text("handler"),
            given.text("runtime"),
            workers and _checked_workers(workers),
            batching,
            self._timeouts(given),
            {"preload_model": given.flag("preload_model", False)} if given.text("preload_model") else {},
            s3_sse_kms=given.flag("s3_sse_kms", False),
        )

    def _timeouts(self, given: Parameters) -> Json:
        return timeouts_in(given)

    def _registered(self, model: ModelStatus) -> str:
        workers = model.tuning.min_workers
        text = f'Model "{model.spec.name}" Version: {model.spec.version} registered with {workers} initial workers'
        return text if workers else f"{text}. Use scale workers API to add workers for the model."

    def _scaled(self, name: str, version: str | None, workers: int) -> str:
        return f"Workers scaled to {workers} for model: {name}" + (f", version: {version}" if version else "")

    async def _ask_handler(self, model: ModelStatus) -> Any:
        name = model.spec.name
        try:
            call = Call(str(uuid.uuid4()), name, model.spec.version, [(b"describe", b"True")], [])
            reply = await self.engine.predict(call)
        except CallFailed as failed:
            if failed.failure is not Failure.NO_WORKERS:
                raise
            message = (
                f'Model "{name}" has no worker to serve describe request. Please use scale workers API to add workers.'
            )
            raise Refused(503, "ServiceUnavailableException", message, failed.cause) from None
        if reply.rest:
            reply.rest.abandon()
        return json_or_text(reply.body)


def _present(**values: Any) -> Json:
    return {name: value for name, value in values.items() if value is not None}


def _plan(given: Parameters) -> Plan:
    text, shadow = given.text("canary"), given.flag("shadow", False)
    if shadow == (text is not None):
        raise BadRequest("Give either canary=PERCENT or shadow=true.")
    percent = float(text) if text and re.fullmatch(r"[0-9]*\.?[0-9]+", text) else 0
    if text and not 0 < percent < 100:
        cause = "The old version needs some requests, for comparison. To switch at once, use set-default or --now."
        raise BadRequest("Parameter canary must be a per cent above 0 and below 100.", cause * (percent == 100))
    numbers = _present(**{name: given.number(name) for name in ("step_seconds", "step_requests", "workers")})
    for name, number in numbers.items():
        if number < (least := int(name != "step_seconds")):
            raise BadRequest(f"Parameter {name} must be at least {least}, not {number}.")
    _checked_workers(numbers.get("workers", 0))
    return Plan(100 if shadow else percent, shadow, **numbers)


def _initial_workers(given: Parameters) -> int | None:
    """Many scripts register with the names that scaling takes. That is clear as long as all give one number."""
    workers = given.at_least("initial_workers", 0)
    if workers is None:
        workers = given.at_least("min_worker", 0)
    for name in ("min_worker", "max_worker"):
        if given.at_least(name, 0) not in (None, workers):
            raise BadRequest(f"Parameter {name} differs from initial_workers. Scale the model once it is registered.")
    return workers


def _checked_workers(count: int) -> int:
    if count > _MOST_WORKERS:
        raise BadRequest(f"A model can have at most {_MOST_WORKERS} workers.")
    return count
