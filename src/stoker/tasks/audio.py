"""Decodes a recording. PyAV brings FFmpeg's libraries with it, so no ffmpeg program is needed."""

from __future__ import annotations

import io
from collections.abc import Iterator

import av
import numpy
from numpy.typing import NDArray

from stoker import Reject

# No playlist is among them, since FFmpeg would open the files and URLs that one names.
_CONTAINERS = "aac,aiff,amr,caf,flac,matroska,mov,mp3,mpeg,ogg,wav"
_UNREADABLE = "The file is damaged, or is not audio in one of the formats flac, m4a, mp3, mp4, ogg, wav and webm."


def samples_of(recording: bytes, rate: int, most_seconds: int) -> NDArray[numpy.float32]:
    """The first audio track, as one channel with `rate` samples a second."""
    pieces, count = [], 0
    try:
        for frame in _frames(recording, rate):
            count += frame.samples
            if count > most_seconds * rate:  # a small file of silence can hold days
                raise Reject(f"The recording is longer than {most_seconds // 60} minutes. Send it in parts.", 400)
            pieces.append(frame.to_ndarray()[0])
    except (av.FFmpegError, ValueError, OSError):
        raise Reject(_UNREADABLE, 400) from None
    if not count:
        raise Reject("The file has no audio in it.", 400)
    samples = numpy.concatenate(pieces, dtype=numpy.float32)
    samples /= 2**15
    return samples


def _frames(recording: bytes, rate: int) -> Iterator[av.AudioFrame]:
    # Integers, because FFmpeg averages the channels only then. For floats it adds them up to more than full scale.
    resampler = av.AudioResampler("s16", "mono", rate)
    only_these = {"format_whitelist": _CONTAINERS}
    with av.open(io.BytesIO(recording), "r", container_options=only_these, metadata_errors="ignore") as container:
        if container.streams.audio:
            for frame in container.decode(audio=0):
                yield from resampler.resample(frame)
            yield from resampler.resample(None)
