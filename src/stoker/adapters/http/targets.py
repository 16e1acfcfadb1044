"""Which paths are predictions, and of what."""

from collections.abc import Callable
from typing import NamedTuple

from stoker.domain.errors import BadRequest
from stoker.wire.orders import Input
from stoker.wire.protocols import KSERVE_V1, KSERVE_V2
from stoker.wire.routes import METHODS, ROUTE_HEADER


class Target(NamedTuple):
    """The model that a path asks a prediction of."""

    model: str | None  # None leaves it to a parameter, or to the only start-up model
    version: str | None = None
    headers: tuple[tuple[bytes, bytes], ...] = ()  # what the route tells the handler
    query_is_input: bool = False
    route: str = ""  # one of OpenAI's, whose body names the model


FindTarget = Callable[[str], Target | None]

DESCRIPTION_PATH = "/api-description"
# The summaries for the OpenAPI document, which shows those of these paths that its listener finds a target in.
SUMMARIES = {
    "/predictions/{model_name}": "Predict with the default version.",
    "/predictions/{model_name}/{model_version}": "Predict with one version.",
    "/explanations/{model_name}": "Explain a prediction of the default version.",
    "/explanations/{model_name}/{model_version}": "Explain a prediction of one version.",
    "/invocations": "Predict, as SageMaker does.",
    "/models/{model_name}/invoke": "Predict, as a SageMaker multi-model endpoint does.",
    "/v1/models/{model_name}:predict": "Predict, as KServe's first protocol does.",
    "/v2/models/{model_name}/infer": "Predict, as the open inference protocol does.",
    "/v1/audio/transcriptions": "Turn speech into text, as OpenAI does.",
    "/v1/chat/completions": "Answer a conversation, as OpenAI does.",
    "/v1/completions": "Continue a text, as OpenAI does.",
    "/v1/embeddings": "Turn texts into vectors, as OpenAI does.",
    "/v1/rerank": "Rank documents by their relevance to a query, as Cohere does.",
}

_NOT_MODELS = ("models", "workflows", "incidents", "ready", "wfpredict")
_EXPLAINS = {"predictions": False, "explanations": True, "predict": False, "infer": False, "explain": True}
_OPENAI = {path: Target(None, None, ((ROUTE_HEADER, name.encode()),), route=name) for name, path in METHODS.items()}


def _explain(verb: str) -> tuple[bytes, bytes]:
    return b"explain", str(_EXPLAINS[verb]).encode()


def torchserve_target(path: str) -> Target | None:
    match path.removesuffix("/").split("/")[1:]:
        case ["predictions" | "explanations" as verb, model, *rest]:
            url_path = (b"url_path", "/".join(rest[1:]).encode())
            return Target(model, rest[0] if rest else None, (_explain(verb), url_path))
        case ["v1", "models", call] if call.endswith((":predict", ":explain")):
            model, _, action = call.rpartition(":")
            return Target(model, None, (_explain(action), KSERVE_V1))
        case ["v2", "models", model, "infer" | "explain" as verb]:
            return Target(model, None, (_explain(verb), KSERVE_V2))
        case ["v2", "models", model, "versions", version, "infer" | "explain" as verb]:
            return Target(model, version, (_explain(verb), KSERVE_V2))
        case [model, version, "predict"] if model not in _NOT_MODELS:
            return Target(model, version, query_is_input=True)
    return _OPENAI.get(path.removesuffix("/")) or _invocation_target(path)


def mms_target(path: str) -> Target | None:
    match path.split("/")[1:]:
        case ["predictions", model, *_] if model:
            return Target(model)
    return _invocation_target(path)


def no_target(path: str) -> None:
    """For a listener that serves no predictions."""


def routed_path(method: str, path: str) -> str:
    """OPTIONS is answered on every path and without a key, since it is also a browser's CORS preflight."""
    return DESCRIPTION_PATH if method == "OPTIONS" else path.removesuffix("/") or "/"


def with_predict_route(find: FindTarget, route: str | None) -> FindTarget:
    """Makes a platform's route a prediction of the only start-up model, unless it is a route that names a model."""
    # In /v1/predict, the first part is more likely a version of the API than a model.
    if not route or (find(route) and not route.endswith("/predict")):
        return find
    return lambda path: Target(None, None, (_explain("predict"),)) if path == route else find(path)


def implied_model(at_startup: list[str], query: list[Input], form: list[Input]) -> str:
    """For a path that names none."""
    fields = query if len(at_startup) == 1 else query + form
    named = [value.decode(errors="replace") for name, _, value in fields if name == "model_name" and value]
    if not named and len(at_startup) != 1:
        raise BadRequest("Parameter model_name is required.")
    return (named or at_startup)[0]


def _invocation_target(path: str) -> Target | None:
    match path.removesuffix("/").split("/")[1:]:
        case ["invocations"]:
            return Target(None, query_is_input=True)
        case ["models", model, "invoke"]:
            return Target(model, query_is_input=True)
        case [model, "predict"] if model not in _NOT_MODELS:
            return Target(model, query_is_input=True)
    return None
