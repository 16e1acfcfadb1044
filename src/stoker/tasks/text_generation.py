"""Text generation, one request at a time, with a causal language model."""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Iterator
from typing import Annotated, Any

from jinja2 import TemplateError
from pydantic import BaseModel, ConfigDict, Field
from transformers import AutoModelForCausalLM, AutoTokenizer

from stoker import Reject
from stoker.openai import Usage
from stoker.tasks.pretrained import Source, load_model, load_part
from stoker.tasks.texts import beginning
from stoker.tasks.token_stream import Detokenizer, generated_tokens

# None leaves the choice to the model's generation_config.json.
Count = Annotated[int, Field(ge=1)] | None
Temperature = Annotated[float, Field(ge=0, le=2)] | None
TopP = Annotated[float, Field(ge=0, le=1)] | None
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)] | None

_LEAST_TEMPERATURE = 1e-5  # below it, dividing the scores overflows
_CONTEXT_IF_UNKNOWN = 4096
_COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions
_PREDICTION_TOKENS = 256


class Prompt(BaseModel):
    """A text to continue, and how to choose the tokens."""

    model_config = ConfigDict(extra="forbid")

    prompt: str
    max_tokens: Count = None
    temperature: Temperature = None
    top_p: TopP = None
    seed: Seed = None


class TextGeneration:
    """Owns a language model and its tokenizer."""

    def load(self, context: Any) -> None:
        source = Source.of(context)
        self._tokenizer = load_part(AutoTokenizer, source)
        self._model = load_model(AutoModelForCausalLM, source)
        config = self._model.config.get_text_config()
        self._context = getattr(config, "max_position_embeddings", None) or _CONTEXT_IF_UNKNOWN
        ends = self._model.generation_config.eos_token_id
        self._ends = ends if isinstance(ends, list) else [ends]

    def predict(self, request: str | Prompt) -> Iterator[str]:
        asked = Prompt(prompt=request) if isinstance(request, str) else request
        tokens = self._tokens(asked.prompt)
        limit = self._limit(tokens, asked.max_tokens, _PREDICTION_TOKENS)
        with contextlib.closing(self._generate(tokens, limit, asked.temperature, asked.top_p, asked.seed)) as pieces:
            yield from (piece for piece in pieces if isinstance(piece, str) and piece)

    def v1_completions(
        self,
        prompt: str,
        max_tokens: Count = None,
        temperature: Temperature = None,
        top_p: TopP = None,
        seed: Seed = None,
    ) -> Iterator[str | Usage]:
        tokens = self._tokens(prompt)
        return self._generate(tokens, self._limit(tokens, max_tokens, _COMPLETION_TOKENS), temperature, top_p, seed)

    def v1_chat_completions(
        self,
        messages: list[dict[str, str]],
        max_tokens: Count = None,
        temperature: Temperature = None,
        top_p: TopP = None,
        seed: Seed = None,
    ) -> Iterator[str | Usage]:
        if not self._tokenizer.chat_template:
            raise Reject("This model has no chat template, so it cannot hold a conversation. Use /v1/completions.", 400)
        try:
            prompt = self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        except TemplateError as error:
            if type(error) is not TemplateError:  # its subclasses are the template's own faults
                raise
            raise Reject(f"The model's chat template refuses these messages: {error}", 400) from None
        tokens = self._tokens(prompt, add_special_tokens=False)  # the template has written them
        return self._generate(tokens, self._limit(tokens, max_tokens, self._context), temperature, top_p, seed)

    def _tokens(self, prompt: str, add_special_tokens: bool = True) -> list[int]:
        if beginning(prompt, self._context, self._tokenizer) != prompt:
            raise Reject(f"This model's maximum context length is {self._context} tokens. The prompt has more.", 400)
        return list(self._tokenizer(prompt, add_special_tokens=add_special_tokens).input_ids)

    def _limit(self, prompt: list[int], asked: int | None, usual: int) -> int:
        """How many tokens may be generated."""
        if not prompt:
            raise Reject("The prompt is empty.", 400)
        room = self._context - len(prompt)
        if room < (asked or 1):
            more = f", and max_tokens asks for {asked} more" if asked else ""
            raise Reject(
                f"This model's maximum context length is {self._context} tokens. The prompt has {len(prompt)}{more}.",
                400,
            )
        return asked or min(usual, room)

    def _generate(
        self, prompt: list[int], limit: int, temperature: float | None, top_p: float | None, seed: int | None
    ) -> Generator[str | Usage, None, None]:
        text = Detokenizer(self._tokenizer, prompt)
        options = {"max_new_tokens": limit, "tokenizer": self._tokenizer, **_sampling(temperature, top_p)}
        tokens = generated_tokens(self._model, prompt, seed, **options)
        with contextlib.closing(tokens):
            for count, token in enumerate(tokens, 1):
                # First, since a stop sequence in the text ends the reading.
                yield Usage(len(prompt), count, reached_limit=count == limit and token not in self._ends)
                yield text.add(token)
        yield text.rest()


def _sampling(temperature: float | None, top_p: float | None) -> dict[str, Any]:
    if temperature is not None and temperature < _LEAST_TEMPERATURE:
        return {"do_sample": False}
    given = {name: value for name, value in (("temperature", temperature), ("top_p", top_p)) if value is not None}
    return {**given, "do_sample": True} if given else {}
