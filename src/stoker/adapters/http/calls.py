"""Turns an HTTP request for a prediction into a call. Stoker's own server and the Ray gateway both do it here."""

import json
import re
from collections.abc import Mapping

from starlette.types import Receive

from stoker.adapters.errors import bad_token, too_large
from stoker.adapters.http.inputs import as_inflated, form_fields, read_body, split_body
from stoker.adapters.http.targets import Target, implied_model
from stoker.adapters.openai import named_model
from stoker.adapters.sizes import check_size
from stoker.adapters.tokens import Keys
from stoker.config.settings import Settings
from stoker.domain.backend import Backend
from stoker.domain.call import Call
from stoker.domain.errors import BadRequest
from stoker.domain.secrets import fields_without_keys, headers_without_keys
from stoker.wire.orders import Header, Input
from stoker.wire.protocols import FILES_HEADER, QUERY_HEADER

_VALUES = re.compile(rb"=[^&]*")


def without_describe(headers: list[Header]) -> list[Header]:
    """`describe` makes a handler describe itself, which is for operators only."""
    return [header for header in headers if header[0].lower() != b"describe"]


async def read_inputs(
    receive: Receive, fields: dict[bytes, bytes], headers: list[Header], limit: int, settings: Settings
) -> tuple[list[Header], list[Input]]:
    """A request's inputs, and its headers as they fit them. `fields` are the same headers, by lower-case name."""
    body = await read_body(receive, fields, limit)
    media_type, encoding = fields.get(b"content-type", b"").decode("latin-1"), fields.get(b"content-encoding", b"")
    file_names: dict[str, str] = {}
    inputs = await split_body(body, media_type, encoding, settings.decode_input_request, file_names)
    if file_names:
        headers = [*headers, (FILES_HEADER, json.dumps(file_names).encode())]
    return as_inflated(headers, body) if encoding else headers, inputs


def _refuse_options(query: bytes) -> None:
    """OpenAI's routes read only the body, and an option must not be ignored. Azure's clients add `api-version`."""
    if any(name != "api-version" for name, _, _ in form_fields(query)):
        raise BadRequest("This route takes its options in the body, and not in the query.")


class CallReader:
    """Owns the rules for who may ask for a prediction, which model is meant, and what its handler gets to see."""

    def __init__(self, backend: Backend, keys: Keys | None) -> None:
        self._backend, self._keys = backend, keys
        self._limits, self._usual_limit = backend.limits, backend.limits.usual.request

    def check_head(self, fields: Mapping[bytes, bytes], target: Target) -> int:
        """Gives the size that the body may have. Raises for a request whose body need not be read."""
        if self._keys and not self._keys.allows("inference", fields.get(b"authorization")):
            raise bad_token()
        limit, limits = self._usual_limit, self._limits
        if limits.own:
            limit = limits.of(target.model, target.version).request if target.model else limits.largest_request
        if float(fields.get(b"content-length", 0)) > limit:  # int refuses thousands of leading zeros
            raise too_large(limit)
        return limit

    def call(
        self,
        id: str,
        target: Target,
        query: bytes,
        fields: Mapping[bytes, bytes],
        headers: list[Header],
        inputs: list[Input],
    ) -> Call:
        from_query = form_fields(query) if target.query_is_input else []
        if not (model := target.model):
            if target.route and query:
                _refuse_options(query)
            model = self._model_of(target, from_query, inputs)
            if self._limits.own:
                check_size(inputs, self._limits.of(model, None))
        if b"describe" in fields:
            headers = without_describe(headers)
        if query:
            headers = [*headers, (QUERY_HEADER, _VALUES.sub(b"", query))]
        headers = [*headers, *target.headers]
        if self._keys:
            headers, from_query = headers_without_keys(headers), fields_without_keys(from_query)
        return Call(id, model, target.version, headers, from_query + inputs, target.route)

    def _model_of(self, target: Target, from_query: list[Input], inputs: list[Input]) -> str:
        """For a path that names none."""
        if target.route:
            return named_model(self._backend, target.route, inputs)
        return implied_model(self._backend.startup_models(), from_query, inputs)
