"""Teaches pydantic arrays, pictures and files. numpy and Pillow are imported only if an annotation names them."""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import io
import math
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from pydantic import BaseModel, EncodedBytes
from pydantic_core import core_schema

from stoker.worker import codec
from stoker.worker.apis.typed.values import Array, File

OCTETS, NPY = "application/octet-stream", "application/x-npy"
NPY_MAGIC = b"\x93NUMPY"
UNIONS = (Union, getattr(types, "UnionType", Union))
OF_A_RESULT: dict[str, Any] = {}  # the context in which a handler's result is validated
# Not every format that Pillow knows: for some it runs other programs.
_PICTURE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_JSON_TYPES = {"b": "boolean", "i": "integer", "u": "integer", "f": "number", "U": "string", "O": "string"}
_SOURCES = {"b": "b", "i": "iuf", "u": "iuf", "f": "iuf", "U": "U", "O": "U"}  # the kinds that may become each kind
_IN_WORDS = {"b": "true or false", "U": "strings", "O": "strings"}
_SCALARS = frozenset((str, int, float, bool, type(None)))


class Upload(bytes):
    """Bytes that came as they are, and not inside JSON. It knows their media type and their file's name."""

    media_type, name = OCTETS, ""

    @classmethod
    def of(cls, content: bytes, media_type: str, name: str = "") -> Upload:
        if isinstance(content, cls):
            return content
        upload = cls(content)
        upload.media_type, upload.name = media_type or OCTETS, name
        return upload


def is_picture(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def is_array(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("numpy"), "ndarray", ()))


def marked(annotation: Any) -> Any:
    """The annotation, with a validator on each array, picture and file in it. Gives the same object if it has none."""
    return _Marker().mark(annotation, is_in_class=False)


class _Marker:
    """Walks one annotation, and owns what it has learnt of the classes in it."""

    def __init__(self) -> None:
        self._has_changed: dict[type, bool] = {}
        self._marks = 0

    def mark(self, annotation: Any, is_in_class: bool) -> Any:
        origin, arguments = get_origin(annotation), get_args(annotation)
        if origin is Annotated:
            base, *notes = arguments
            inner = base if _is_settled(base, notes) else self.mark(base, is_in_class)
            return annotation if inner is base else Annotated[(inner, *notes)]
        if note := _note_for(annotation, is_in_class):
            self._marks += 1
            return Annotated[annotation, note]
        if origin is Iterable and arguments and not is_in_class:
            # pydantic would validate the items only as the handler takes them.
            return types.GenericAlias(list, self.mark(arguments[0], is_in_class))
        if origin and origin is not Literal:
            inside = tuple(self.mark(argument, is_in_class) for argument in arguments)
            if all(new is old for new, old in zip(inside, arguments)):
                return annotation
            return (Union if origin in UNIONS else origin)[inside if len(inside) > 1 else inside[0]]
        if isinstance(annotation, type):
            if annotation not in self._has_changed:
                self._has_changed[annotation] = False  # it may refer to itself
                self._has_changed[annotation] = self._mark_fields(annotation)
            self._marks += self._has_changed[annotation]
        return annotation

    def _mark_fields(self, holder: type) -> bool:
        """Changes the class in place, since the handler must be given its own. It still takes what it took before."""
        marks = self._marks
        if issubclass(holder, BaseModel):
            holder.model_rebuild(raise_errors=False)
            for info in holder.model_fields.values():
                if not _is_settled(info.annotation, info.metadata):
                    info.annotation = self.mark(info.annotation, is_in_class=True)
            if self._marks > marks:
                holder.model_rebuild(force=True, raise_errors=False)
        elif dataclasses.is_dataclass(holder) or hasattr(holder, "__total__"):  # the second is a TypedDict
            for name, hint in get_type_hints(holder, include_extras=True).items():
                if (new := self.mark(hint, is_in_class=True)) is not hint:
                    holder.__annotations__[name] = new
                    if name in (fields := getattr(holder, "__dataclass_fields__", {})):
                        fields[name].type = new
        return self._marks > marks


def _note_for(annotation: Any, is_in_class: bool) -> Array | _Binary | None:
    if _is_array_type(annotation):
        return Array()
    if annotation is getattr(sys.modules.get("PIL.Image"), "Image", NotImplemented):
        return _PICTURE
    if annotation is bytes and not is_in_class:  # a class's own configuration says how its bytes are written
        return _BYTES
    return _FILE if annotation is File else None


def _is_settled(base: Any, notes: list[Any]) -> bool:
    """Whether the notes on a type already say how it is read, as those of pydantic's `Base64Bytes` do."""
    is_encoded = base is bytes and any(isinstance(note, EncodedBytes) for note in notes)
    return is_encoded or any(isinstance(note, (Array, _Binary)) for note in notes)


# Arrays


def _is_array_type(annotation: Any) -> bool:
    origin = get_origin(annotation) or annotation
    origin = getattr(origin, "__value__", origin)  # NDArray is an alias in recent releases of numpy
    return (get_origin(origin) or origin) is getattr(sys.modules.get("numpy"), "ndarray", NotImplemented)


def _declared_dtype(annotation: Any) -> Any:
    """The dtype in `NDArray[np.float32]`. None if it names none, or only a family such as `np.floating`."""
    import numpy

    last = (get_args(annotation) or (None,))[-1]
    scalar = get_args(last)[0] if get_origin(last) is numpy.dtype else last
    return scalar if scalar in set(numpy.sctypeDict.values()) else None


def array_schema(array: Array, annotation: Any) -> Any:
    import numpy

    declared = array.dtype if array.dtype is not None else _declared_dtype(annotation)
    dtype = None if declared is None else numpy.dtype(declared)
    if dtype is not None and dtype.kind not in _JSON_TYPES:
        raise TypeError(f"An array of {dtype} has no form in JSON.")
    return core_schema.no_info_plain_validator_function(
        lambda value: as_array(value, dtype, array.shape),
        serialization=core_schema.plain_serializer_function_ser_schema(codec.as_plain, when_used="json"),
        metadata={"dtype": dtype, "shape": array.shape},
    )


def array_json_schema(schema: Any) -> dict[str, Any]:
    dtype, shape = schema["metadata"].get("dtype"), schema["metadata"].get("shape")
    items: dict[str, Any] = {} if dtype is None or shape is None else {"type": _JSON_TYPES[dtype.kind]}
    for size in reversed((None,) if shape is None else shape):
        items = {"type": "array", "items": items, **({} if size is None else {"minItems": size, "maxItems": size})}
    tensor = {"dtype": None if dtype is None else dtype.name, "shape": None if shape is None else list(shape)}
    return {**items, "x-array": tensor}


def as_array(value: Any, dtype: Any, shape: tuple[int | None, ...] | None) -> Any:
    import numpy

    if isinstance(value, bytes):
        array = _read_npy(value)
    elif isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
        tensor: Any = value
        array = (tensor.float() if "bfloat" in str(tensor.dtype) else tensor).numpy(force=True)
    elif is_array(value):
        array = value
    elif isinstance(value, (list, tuple, numpy.generic)) or hasattr(value, "__array__") or shape == ():
        array = _from_lists(value, dtype)
    else:
        raise ValueError("Input should be an array")
    if shape is not None and (array.ndim != len(shape) or any(s not in (None, n) for s, n in zip(shape, array.shape))):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"Input should have the shape [{wanted}], not {list(array.shape)}")
    return array if dtype is None or array.dtype == dtype else _cast(array, dtype)


def _from_lists(value: Any, dtype: Any) -> Any:
    import numpy

    # As objects first: numpy would make text of numbers among text, and give every string the longest one's room.
    try:
        kinds = set(map(type, (objects := numpy.array(value, dtype=object)).ravel()))
    except ValueError:
        kinds = {list}
    if kinds & {list, tuple, numpy.ndarray}:
        raise ValueError("Input should be an array whose rows are equally long")
    wants_text = dtype is not None and dtype.kind in "UO"
    if wants_text and all(issubclass(kind, str) for kind in kinds):
        return objects if dtype.kind == "O" else objects.astype(str)
    is_numbers = all(issubclass(kind, (int, float, numpy.number, numpy.bool_)) for kind in kinds)
    if wants_text or not is_numbers:
        raise ValueError(
            f"Input should be an array of {_IN_WORDS.get(dtype.kind if dtype is not None else '', 'numbers')}"
        )
    array = numpy.array(value)
    # numpy rounds large integers to floats, if they stand beside a float or do not all fit one of its types.
    if dtype is not None and dtype.kind in "iu" and array.dtype.kind in "fO":
        with contextlib.suppress(OverflowError, ValueError):
            if ((exact := objects.astype(dtype)) == objects).all():
                return exact
        raise ValueError(f"Input should hold whole numbers within the range of {dtype.name}")
    if array.dtype.kind == "O" and dtype is not None and dtype.kind == "f":  # JavaScript writes 1e20 as an integer
        with contextlib.suppress(OverflowError):
            return objects.astype(float)
    if array.dtype.kind == "O":
        raise ValueError("Input should be an array of numbers")
    return array


def _cast(array: Any, dtype: Any) -> Any:
    """Refuses what would change a value by more than rounding."""
    import numpy

    if array.size and array.dtype.kind not in _SOURCES[dtype.kind] + "O" * (dtype.kind == "U"):
        raise ValueError(f"Input should be an array of {_IN_WORDS.get(dtype.kind, 'numbers')}")
    with numpy.errstate(all="ignore"):
        cast = array.astype(dtype)
        if dtype.kind in "iu" and not (cast == array).all():
            raise ValueError(f"Input should hold whole numbers within the range of {dtype.name}")
        if dtype.kind == "f" and (numpy.isinf(cast) & ~numpy.isinf(array)).any():
            raise ValueError(f"Input should hold numbers within the range of {dtype.name}")
    return cast


def _read_npy(content: bytes) -> Any:
    from numpy.lib import format as npy

    file = io.BytesIO(content)
    try:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
        # numpy allocates what the header claims before it reads.
        if dtype.kind in "biufU" and math.prod(shape) * dtype.itemsize == len(content) - file.tell() and dtype.itemsize:
            array = npy.read_array(io.BytesIO(content), allow_pickle=False)
            return array.astype(dtype.newbyteorder("="), copy=False)
    except Exception:  # the header is Python's syntax, whose parsers raise many things
        pass
    raise ValueError("Input should be a JSON array, or a whole .npy file of numbers or text")


# Pictures, files and bytes


@dataclasses.dataclass(frozen=True)
class _Binary:
    """Marks a type that comes as an upload or, inside JSON, as base64."""

    media_type: str
    read: Callable[[Any], Any]
    write: Callable[[Any], str]

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        writer = core_schema.plain_serializer_function_ser_schema(self.write, when_used="json")
        return core_schema.with_info_plain_validator_function(self._validate, serialization=writer)

    def _validate(self, value: Any, info: Any) -> Any:
        if info.context is OF_A_RESULT and isinstance(value, str):  # it would be taken for base64
            raise ValueError("Input should be bytes, a file or a picture, and is text")
        return self.read(value)

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> dict[str, Any]:
        return {"type": "string", "format": "binary", "contentMediaType": self.media_type}


def _as_file(value: Any) -> File:
    if isinstance(value, File):
        return value
    if isinstance(value, (bytes, bytearray)):
        return File(bytes(value), getattr(value, "media_type", OCTETS), getattr(value, "name", ""))
    if isinstance(value, str):
        head, _, data = value.partition(";base64,") if value.startswith("data:") else ("", "", value)
        try:
            content = from_base64(data)
        except ValueError:
            pass
        else:
            return File(content, head.removeprefix("data:") or OCTETS)
    raise ValueError("Input should be a file or, inside JSON, its content in base64")


def _as_picture(value: Any) -> Any:
    from PIL import Image, ImageOps

    if is_picture(value):
        return value
    content = _as_file(value).content
    Image.init()
    try:
        picture = Image.open(io.BytesIO(content), formats=[name for name in _PICTURE_FORMATS if name in Image.OPEN])
        if picture.width * picture.height > (Image.MAX_IMAGE_PIXELS or math.inf):
            raise Image.DecompressionBombError
        picture.load()  # now, so that a file that is cut short fails its own request and not a batch
        ImageOps.exif_transpose(picture, in_place=True)
    except Image.DecompressionBombError:
        raise ValueError(f"Input should be a picture of at most {Image.MAX_IMAGE_PIXELS} pixels") from None
    except MemoryError:
        raise
    except Exception:  # each of Pillow's decoders has errors of its own
        raise ValueError("Input should be a whole picture, such as a JPEG or PNG file") from None
    return picture


def picture_file(picture: Any, accept: str = "") -> File:
    """A PNG, which loses nothing, unless the client asks for another format and not for that."""
    asked = [name for name in ("png", "webp", "jpeg") if f"image/{name}" in accept]
    name, saved = asked[0] if asked and "image/*" not in accept else "png", io.BytesIO()
    if picture.mode in ("CMYK", "YCbCr", "HSV") or (name == "jpeg" and picture.mode not in ("RGB", "L")):
        picture = picture.convert("RGB")
    picture.save(saved, name)
    return File(saved.getvalue(), f"image/{name}")


def from_base64(text: str) -> bytes:
    return base64.b64decode("".join(text.split()), altchars=b"-_", validate=True)


def as_base64(content: bytes | bytearray) -> str:
    return base64.b64encode(content).decode()


def _data_url(file: File) -> str:
    return f"data:{file.media_type};base64,{as_base64(file.content)}"


def as_plain(value: Any) -> Any:
    """For a value that no annotation describes."""
    return _data_url(picture_file(value)) if is_picture(value) else codec.as_plain(value)


def spelt_out(value: Any) -> Any:
    """For dicts and lists that no annotation describes, so that what they hold is written as if one did.

    pydantic would write bytes in base64's other alphabet, and use up an iterator before it is searched for NaN.
    """
    if isinstance(value, dict):
        return {key: each if type(each) in _SCALARS else spelt_out(each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return value if _SCALARS.issuperset(map(type, value)) else [spelt_out(each) for each in value]
    if type(value) in _SCALARS:
        return value
    if isinstance(value, (bytes, bytearray)):
        return as_base64(value)
    if isinstance(value, File):
        return _data_url(value)
    return spelt_out(list(value)) if isinstance(value, Iterator) else value


_PICTURE = _Binary("image/*", _as_picture, as_plain)
_FILE = _Binary(OCTETS, _as_file, _data_url)
_BYTES = _Binary(OCTETS, lambda value: _as_file(value).content, as_base64)
