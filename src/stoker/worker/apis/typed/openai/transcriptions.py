"""/v1/audio/transcriptions."""

from __future__ import annotations

from stoker.worker.apis.typed.media import Upload
from stoker.worker.apis.typed.openai.methods import Method
from stoker.worker.apis.typed.openai.request import Request
from stoker.worker.apis.typed.writing import BadResult


async def answer(request: Request, method: Method) -> None:
    recording = method.validated("file", request.take("file", Upload, "an uploaded file, as in curl -F file=@a.mp3"))
    as_text = request.take_choice("response_format", ("json", "text")) == "text"
    request.take_choice("stream", ("false",))
    text = await method.call([recording], method.options(request))
    if not isinstance(text, str):
        raise BadResult(f"v1_audio_transcriptions must return a str, not {type(text).__name__}.")
    if as_text:
        request.answer_text(text + "\n")
    else:
        request.answer({"text": text})
