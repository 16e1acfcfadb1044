"""Runs an ONNX file. The names, types and shapes in the file are the schema of its requests and replies."""

import os
import re
from typing import Annotated, Any

import numpy as np
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as errors
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, create_model

from stoker import Array, Reject
from stoker.tasks.source import Source, with_types
from stoker.worker.apis.typed.entry import Unservable

_SHAPES_DO_NOT_FIT = re.compile(r"broadcast|cannot be reshaped|dimension mismatch|invalid expand shape", re.I)
_DTYPES = {
    **{name: name for name in ("bool", "float16", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)))},
    **{"float": "float32", "double": "float64", "string": "object"},
}


class Onnx:
    """The handler of the task."""

    def load(self, context: Any) -> None:
        self._session = _session(Source.of(context))
        inputs = _fields("Inputs", {each.name: _input_type(each) for each in self._session.get_inputs()})
        outputs = _fields("Outputs", {each.name: _output_type(each) for each in self._session.get_outputs()})
        self.predict = with_types(self.predict, inputs, outputs)  # type: ignore[method-assign]

    def predict(self, request: Any) -> Any:
        """Takes each of the model's inputs by its name, and gives each of its outputs."""
        inputs = {field.alias: getattr(request, key) for key, field in type(request).model_fields.items()}
        try:
            results = self._session.run(None, inputs)
        except errors.InvalidArgument as error:  # such as an index beyond a table
            reason = str(error).rpartition("Status Message: ")[2].rpartition("INVALID_ARGUMENT : ")[2]
            raise Reject(f"The model cannot take this input: {reason.strip()}", 422) from None
        except (errors.Fail, errors.RuntimeException) as error:
            self._blame_shapes(inputs)
            if _SHAPES_DO_NOT_FIT.search(str(error)):  # such as more tokens than the model has positions
                shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in inputs.items())
                raise Reject(f"The model cannot take inputs of these shapes: {shapes}.", 422) from None
            raise
        return {output.name: result for output, result in zip(self._session.get_outputs(), results, strict=True)}

    def _blame_shapes(self, inputs: dict[str, Any]) -> None:
        """Only after a failure, since some exporters give one name to axes that may well differ."""
        seen: dict[str, tuple[str, int]] = {}
        for declared in self._session.get_inputs():
            shape = inputs[declared.name].shape
            if 0 in shape:
                raise Reject(f"{declared.name} is empty.", 422)
            for axis, size in zip(declared.shape, shape, strict=False):
                if isinstance(axis, str) and (first := seen.setdefault(axis, (declared.name, size)))[1] != size:
                    raise Reject(
                        f"The axis {axis} is {first[1]} long in {first[0]}, and {size} in {declared.name}.", 422
                    )


def _session(source: Source) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(os.environ.get("OMP_NUM_THREADS", "0").partition(",")[0])  # the worker's share
    providers: list[Any] = ["CPUExecutionProvider"]
    if source.device != "cpu" and "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        providers.insert(0, ("CUDAExecutionProvider", {"device_id": source.device.removeprefix("cuda:")}))
    return onnxruntime.InferenceSession(source.file, options, providers=providers)


def _fields(title: str, types: dict[str, Any]) -> type[BaseModel]:
    """The fields are numbered, because a tensor's name may be anything, such as `input:0`."""
    fields: dict[str, Any] = {f"field{n}": (kind, Field(alias=name)) for n, (name, kind) in enumerate(types.items())}
    return create_model(title, __config__=ConfigDict(extra="forbid"), **fields)


def _input_type(declared: Any) -> Any:
    if not (dtype := _dtype(declared)):
        raise Unservable(
            f"The model's input {declared.name} is a {declared.type}, which a request cannot hold.",
            "Write a handler for it.",
        )
    array = Annotated[np.ndarray, Array(dtype=dtype, shape=_shape(declared.shape))]
    return array if declared.shape else Annotated[array, BeforeValidator(_scalar_as_array)]


def _scalar_as_array(value: Any) -> Any:
    return np.array(value) if isinstance(value, int | float | str) else value


def _output_type(declared: Any) -> Any:
    if not (dtype := _dtype(declared)):
        return Any  # such as the list of maps that a converted scikit-learn classifier gives
    # Exporters often leave the size of their example on an output, so only the number of axes is promised.
    return Annotated[np.ndarray, Array(dtype=dtype, shape=_shape([None] * len(declared.shape)))]


def _dtype(declared: Any) -> str | None:
    found = re.fullmatch(r"tensor\((\w+)\)", declared.type)
    return _DTYPES.get(found[1]) if found else None


def _shape(axes: list[Any]) -> tuple[int | None, ...] | None:
    """ONNX Runtime gives no axes both for a scalar and for an unknown shape."""
    return tuple(size if isinstance(size, int) and size >= 0 else None for size in axes) or None
