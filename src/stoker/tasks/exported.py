"""Moves a small encoder from torch to ONNX Runtime, which is faster on a CPU, if it gives the same answers there."""

import importlib.util
import io
import logging
import warnings
from collections.abc import Callable
from typing import Any

import torch

log = logging.getLogger(__name__)

# An export records one run. These architectures take the same steps for every input, so one run shows them all.
_ARCHITECTURES = ("bert", "distilbert", "roberta", "xlm-roberta", "camembert", "mpnet")
# ONNX Runtime keeps a private copy of the weights in each worker, and the export needs a few more for a moment.
_MOST_PARAMETERS = 40_000_000
_TOLERANCE = 2e-5
_SENTENCE = "The quick brown fox jumps over 2 lazy dogs, naïvely. "

Run = Callable[[Any], Any]


def exported(model: Any, output: str, features_of: Run, *, takes_pairs: bool) -> Run | None:
    """A function from the library's features to `output`, or None if torch is to go on. The model loses its weights."""
    config = getattr(model.transformers_model, "config", None)
    if (
        getattr(config, "model_type", "") not in _ARCHITECTURES
        or not type(model.transformers_model).__module__.startswith("transformers.")
        or sum(each.numel() for each in model.parameters()) > _MOST_PARAMETERS
        or not all(map(importlib.util.find_spec, ("onnx", "onnxruntime")))
    ):
        return None
    # Batches with and without padding, and the shortest and longest inputs. The first is the one that is recorded.
    texts = [[_SENTENCE, "Yes"], [""], [_SENTENCE * 100], ["No"] * 3, ["A", _SENTENCE * 4, "", _SENTENCE]]
    probes = [features_of([("A fox", text) for text in batch] if takes_pairs else batch) for batch in texts]
    try:
        run = _export(model, output, probes[0])
        with torch.no_grad():
            for probe in probes:
                torch.testing.assert_close(run(probe), model(dict(probe))[output], rtol=0, atol=_TOLERANCE)
    except Exception as error:
        log.warning("The model stays on torch, since its export to ONNX failed: %s", " ".join(str(error).split())[:300])
        return None
    model.to("meta")
    log.info("The model runs on ONNX Runtime, which gave the same answers as torch.")
    return run


def _export(model: Any, output: str, example: Any) -> Run:
    import onnxruntime

    names = [name for name, value in example.items() if isinstance(value, torch.Tensor)]

    class Positional(torch.nn.Module):  # type: ignore[misc]
        """The model, with tensors for arguments."""

        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *tensors: Any) -> Any:
            return self.model({**example, **dict(zip(names, tensors, strict=True))})[output]

    graph = io.BytesIO()
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the tracer warns of every test of a shape; the probes are the real check
        arguments, axes = tuple(example[name] for name in names), {name: {0: "texts", 1: "tokens"} for name in names}
        torch.onnx.export(
            Positional().eval(), arguments, graph, dynamo=False, opset_version=17, input_names=names, dynamic_axes=axes
        )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(graph.getvalue(), options, providers=["CPUExecutionProvider"])
    session._model_bytes = None  # it is kept only in case the providers change
    used = [each.name for each in session.get_inputs()]
    return lambda features: torch.from_numpy(session.run(None, {name: features[name].numpy() for name in used})[0])
