import io

import av
import numpy
import pytest

from stoker import Reject
from stoker.tasks.audio import samples_of

RATE = 16_000


def recording(container, codec, rate=48_000):
    """One second of a tone of 440 Hz, on two channels."""
    tone = 0.5 * numpy.sin(2 * numpy.pi * 440 * numpy.arange(rate) / rate)
    frame = av.AudioFrame.from_ndarray(numpy.float32([tone, tone]), "fltp", "stereo")
    frame.sample_rate = rate
    with av.open(file := io.BytesIO(), "w", container) as output:
        stream = output.add_stream(codec, rate)
        output.mux(stream.encode(frame) + stream.encode(None))
    return file.getvalue()


@pytest.mark.parametrize(
    ("container", "codec", "rate"),
    [
        ("wav", "pcm_s16le", 8_000),
        ("wav", "pcm_f32le", 44_100),
        ("flac", "flac", 16_000),
        ("mp3", "libmp3lame", 44_100),
        ("mp4", "aac", 48_000),
        ("ogg", "libopus", 48_000),
        ("webm", "libopus", 48_000),
    ],
)
def test_every_format_gives_the_same_tone(container, codec, rate):
    samples = samples_of(recording(container, codec, rate), RATE, 60)
    assert len(samples) == pytest.approx(RATE, rel=0.06)
    assert numpy.abs(numpy.fft.rfft(samples, RATE)).argmax() == 440
    assert numpy.abs(samples[4000:12000]).max() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(
    ("content", "text"),
    [
        (b"", "is not audio"),
        (b"plain text" * 100, "is not audio"),
        (recording("mp4", "aac")[:2000], "is damaged"),
        (recording("wav", "pcm_s16le").partition(b"data")[0] + b"data\0\0\0\0", "no audio in it"),
    ],
    ids=["empty", "text", "cut short", "no samples"],
)
def test_what_is_not_a_recording_is_refused(content, text):
    with pytest.raises(Reject, match=text):
        samples_of(content, RATE, 60)


def test_a_recording_that_is_too_long_is_refused():
    with pytest.raises(Reject, match="longer than"):
        samples_of(recording("flac", "flac"), RATE, 0)


def test_a_playlist_cannot_name_a_file_of_the_server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private.wav").write_bytes(recording("wav", "pcm_s16le"))
    with pytest.raises(Reject, match="is not audio"):
        samples_of(b"ffconcat version 1.0\nfile private.wav\n", RATE, 60)
