"""Speech to text, with a Whisper model."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import BaseModel, Field
from transformers import AutoModelForSpeechSeq2Seq, AutoProcessor

from stoker import Reject
from stoker.tasks.audio import samples_of
from stoker.tasks.pretrained import Source, load_model, load_part

_MOST_SECONDS = 3600  # the spectrogram of an hour takes about a gigabyte to compute
_LEAST_TEMPERATURE = 1e-5  # below it, dividing the scores overflows


class Transcript(BaseModel):
    """What was said."""

    text: str


class SpeechToText:
    """Owns a Whisper model and its processor."""

    def load(self, context: Any) -> None:
        source = Source.of(context)
        self._processor = load_part(AutoProcessor, source)
        self._model = load_model(AutoModelForSpeechSeq2Seq, source)

    def predict(self, file: bytes) -> Transcript:
        return Transcript(text=self.v1_audio_transcriptions(file))

    def v1_audio_transcriptions(
        self,
        file: bytes,
        language: str = "",
        prompt: str = "",
        temperature: Annotated[float, Field(ge=0, le=1)] = 0,
    ) -> str:
        options = {**self._language_options(language), **self._prompt_options(prompt)}
        if temperature >= _LEAST_TEMPERATURE:
            options["temperature"] = temperature
        extractor = self._processor.feature_extractor
        samples = samples_of(file, extractor.sampling_rate, _MOST_SECONDS)
        whole: dict[str, Any] = {}
        if len(samples) > extractor.n_samples:
            # Whisper hears 30 seconds at a time, and finds where to go on by its timestamps.
            whole, options["return_timestamps"] = {"truncation": False, "padding": "longest"}, True
        features = extractor(
            samples, sampling_rate=extractor.sampling_rate, return_tensors="pt", return_attention_mask=True, **whole
        )
        tokens = self._model.generate(**features.to(self._model.device, self._model.dtype), **options)
        text: str = self._processor.tokenizer.decode(tokens[0], skip_special_tokens=True)
        return text.strip()

    def _language_options(self, language: str) -> dict[str, Any]:
        config = self._model.generation_config
        if not getattr(config, "is_multilingual", False):
            if language not in ("", "en"):
                raise Reject("This model knows only English, so language must be en.", 400)
            return {}
        if language and f"<|{language}|>" not in config.lang_to_id:
            known = ", ".join(sorted(token.strip("<|>") for token in config.lang_to_id))
            raise Reject(f"language must be one of {known}.", 400)
        return {"task": "transcribe", "language": language or None}

    def _prompt_options(self, prompt: str) -> dict[str, Any]:
        if not prompt.strip():
            return {}
        try:
            tokens = self._processor.get_prompt_ids(prompt, return_tensors="pt")
        except ValueError:
            raise Reject("prompt may not contain one of the model's special tokens.", 400) from None
        # The other half of the decoder's positions is for the text.
        if len(tokens) > (most := self._model.config.max_target_positions // 2):
            raise Reject(f"prompt has {len(tokens)} tokens, and this model takes at most {most}.", 400)
        return {"prompt_ids": tokens.to(self._model.device)}
