"""Bodies, forms, files, pictures and arrays, as a typed handler gets them."""

import base64
import io

import numpy
import pytest
from PIL import Image

from stoker.wire.protocols import FILES_HEADER, QUERY_HEADER
from support.typed import Handler, as_json, form, request

FORM = "application/x-www-form-urlencoded"
CUSTOMER = """
class Customer(BaseModel):
    age: int = Field(ge=0)
    tags: list[str] = []
def predict(customer: Customer) -> Customer: return customer
"""


def taking(annotation, gives="repr(value)"):
    return Handler(f"def predict(value: {annotation}): return {gives}")


def picture(kind="PNG", size=(3, 2), **options):
    Image.new("RGB", size, "red").save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def npy(array):
    numpy.save(file := io.BytesIO(), array)
    return file.getvalue()


@pytest.mark.parametrize(
    "call",
    [
        as_json({"age": 3, "tags": ["é"]}),
        request('{"age": 3, "tags": ["é"]}'),
        request('\ufeff{"age": 3, "tags": ["é"]}', "application/json"),
        request('{"age": 3, "tags": ["é"]}'.encode("latin-1"), "application/json; charset=latin-1"),
        request('{"age": 3, "tags": ["é"]}', "text/plain"),
        request('{"age": 3, "tags": ["é"]}', "application/octet-stream"),
        form(("age", b"3"), ("tags", "é".encode())),
        form(("age", b"3"), ("tags", '["é"]'.encode()), ("model_name", b"m")),
        form(("data", "application/json", '{"age": 3, "tags": ["é"]}'.encode())),
        ([], [("data", "", '{"age": 3, "tags": ["é"]}'.encode())]),
        (as_json(0)[0], [("model_name", "", b"m"), *as_json({"age": 3, "tags": ["é"]})[1]]),
    ],
)
def test_an_object_is_read_however_it_is_sent(call):
    assert Handler(CUSTOMER)(call).body == '{"age":3,"tags":["é"]}'.encode()


@pytest.mark.parametrize(
    "call, name, said",
    [
        (as_json({"age": -1}), "age", "greater than or equal to 0"),
        (as_json({}), "age", "Field required"),
        (as_json({"age": 1, "tags": ["a", 2]}), "tags.1", "valid string"),
        (as_json([1]), "body", "object"),
        (request("{", "application/json"), "body", "Invalid JSON"),
        (request("[" * 100_000, "application/json"), "body", "Invalid JSON"),
        (request("[" * 100_000), "body", "Invalid JSON"),
        (request("secret"), "body", "JSON object"),
        (request(b"\xff"), "body", "UTF-8"),
        (request(), "body", "JSON object"),
        (form(("age", b"secret")), "age", "valid integer"),
        (form(("age", b"1"), ("age", b"2")), "age", "more than once"),
    ],
)
def test_a_bad_request_is_told_the_fields_name_and_no_value(call, name, said):
    outcome = Handler(CUSTOMER)(call)
    assert said in outcome.fields[name] and outcome.report["message"].startswith(f"{name}: ")
    assert "secret" not in str(outcome.report) and not outcome.report["trouble"]["chain"]


def test_several_parameters_are_fields_and_a_misspelt_one_is_refused():
    handler = Handler("def predict(json: str, model_config: int = Field(2, gt=0), _x: int = 1): return locals()")
    assert handler(as_json({"json": "a"})).json == {"json": "a", "model_config": 2, "_x": 1}
    assert handler(form(("json", b"[1]"), ("_x", b"5"))).json == {"json": "[1]", "model_config": 2, "_x": 5}
    assert {*handler(as_json({"json": "a", "model_config": 0, "top": 1})).fields} == {"top", "model_config"}


def test_a_field_may_be_named_body():
    handler = Handler("def predict(body: str, title: str = ''): return body")
    calls = as_json({"body": "a"}), form(("body", b"a")), ([], [("body", "", b"a")])
    assert [outcome.json for outcome in handler.batch(*calls)] == ["a"] * 3


def test_a_flood_of_mistakes_is_cut_short():
    outcome = taking("list[int]")(as_json(["a"] * 1000))
    assert len(outcome.fields) == 20 and outcome.report["message"].endswith("And 997 more.")


@pytest.mark.parametrize(
    "annotation, call, value",
    [
        ("str", as_json("a"), "a"),
        ("str", request('"a"', "text/plain"), '"a"'),
        ("str", request("12", FORM), "12"),
        ("str", request("[1]"), "[1]"),
        ("str", request("é".encode("utf-16"), "text/plain; charset=utf-16"), "é"),
        ("str", form(("value", b"a")), "a"),
        ("str", form(("upload", "text/plain", b"a")), "a"),
        ("str | list[str]", request('["a"]'), ["a"]),
        ("str | list[str]", request("12"), "12"),
        ("int", request("12\n", "text/plain"), 12),
        ("int = 5", request(), 5),
        ("Literal['a', 'b']", request("b"), "b"),
        ("bytes", request(b"\xff\0"), b"\xff\0"),
        ("bytes", as_json("YQ=="), b'"YQ=="'),
        ("list[bytes]", as_json(["YQ=="]), [b"a"]),
        ("Annotated[bytes, Field(max_length=2)]", request(b"ab"), b"ab"),
        ("Base64Bytes", as_json("WVE9PQ=="), b"YQ=="),
        ("Any", as_json({"a": 1}), {"a": 1}),
        ("Any", request("a", "text/plain"), "a"),
        ("Any", request(b"a", "image/png"), b"a"),
        ("dict[str, int]", form(("a", b"1")), {"a": 1}),
    ],
)
def test_one_parameter_is_the_body(annotation, call, value):
    assert taking(annotation)(call).json == repr(value)


def test_text_that_is_wrapped_or_taken_for_a_form_is_told_how_to_be_sent():
    assert "no object around it" in taking("str")(as_json({"value": "a"})).fields["body"]
    assert "one field named value or data" in taking("str")(form(("x", b"1"))).fields["body"]


def test_a_file_keeps_its_type():
    handler = Handler("def predict(a: File, n: int = 0): return [a.media_type, a.content.hex()]")
    assert handler(form(("a", "audio/wav", b"\xff"))).json == ["audio/wav", "ff"]
    assert handler(as_json({"a": "data:audio/wav;base64,/w=="})).json == ["audio/wav", "ff"]
    assert "base64" in handler(as_json({"a": "not base64!"})).fields["a"]
    assert taking("File", "value.media_type")(request(b"{", "application/json")).json == "application/json"


@pytest.mark.parametrize(
    "call",
    [
        request(picture(), "image/png"),
        request(picture("JPEG"), FORM),
        form(("file", "image/png", picture())),
        as_json(base64.b64encode(picture()).decode()),
        request(
            picture("JPEG", (2, 3), exif=b"Exif\0\0II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0\x06\0\0\0\0\0\0\0")
        ),
    ],
)
def test_a_picture_arrives_decoded_and_upright(call):
    assert taking("Image.Image", "value.size")(call).json == [3, 2]


def test_a_broken_or_huge_picture_is_refused(monkeypatch):
    handler = taking("Image.Image", "value.size")
    for content in (b"", b"text", picture("JPEG", (99, 99))[:-50], picture("EPS")):
        assert "whole picture" in handler(request(content, "image/png")).fields["body"]
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 2)
    assert "at most 2 pixels" in handler(request(picture())).fields["body"]


@pytest.mark.parametrize(
    "annotation, call, dtype, value",
    [
        ("np.ndarray", as_json([[1, 2.5]]), "float64", [[1, 2.5]]),
        ("np.ndarray", request(npy(numpy.ones((1, 2), ">i2"))), "int16", [[1, 1]]),
        ("npt.NDArray[np.float32]", as_json([1]), "float32", [1]),
        ("npt.NDArray[np.floating]", as_json([1.5]), "float64", [1.5]),
        ("npt.NDArray[np.uint64]", as_json([2**64 - 1, 1]), "uint64", [2**64 - 1, 1]),
        ("npt.NDArray[np.int64]", as_json([2**53 + 1, 1.0]), "int64", [2**53 + 1, 1]),
        ("npt.NDArray[np.float64]", as_json([10**20, 1]), "float64", [1e20, 1]),
        ("Optional[npt.NDArray[np.uint8]]", as_json([2.0]), "uint8", [2]),
        ("Annotated[np.ndarray, Array('int32', (None, 2))]", as_json([[1, 2]]), "int32", [[1, 2]]),
        ("Annotated[np.ndarray, Array(object)]", as_json(["a"]), "object", ["a"]),
    ],
)
def test_an_array_has_its_declared_dtype(annotation, call, dtype, value):
    gives = "[value.dtype.name, value, value.flags.writeable]"
    assert taking(annotation, gives)(call).json == [dtype, value, True]


@pytest.mark.parametrize(
    "narrowed, call, said",
    [
        ("", as_json([[1], [1, 2]]), "equally long"),
        ("", as_json([1, "a"]), "numbers"),
        ("", as_json([1, None]), "numbers"),
        ("", as_json([10**30]), "numbers"),
        ("", as_json({"a": 1}), "an array"),
        ("", request(npy(numpy.ones(9))[:-1]), "whole .npy"),
        ("", request(npy(numpy.array([{}]))), "whole .npy"),
        ("'uint8'", as_json([256]), "range of uint8"),
        ("'int64'", as_json([1.5]), "whole numbers"),
        ("'float32'", as_json([1e300]), "range of float32"),
        ("'bool'", as_json([2]), "true or false"),
        ("shape=(None, 2)", as_json([1, 2]), "shape [any, 2], not [2]"),
    ],
)
def test_an_array_is_never_changed_to_fit(narrowed, call, said):
    assert said in taking(f"Annotated[np.ndarray, Array({narrowed})]")(call).fields["body"]


@pytest.mark.parametrize(
    "holder",
    [
        "@dataclasses.dataclass\nclass Scan:",
        "# postponed\n@dataclasses.dataclass\nclass Scan:",
        "class Scan(BaseModel):\n    model_config = ConfigDict(arbitrary_types_allowed=True)",
    ],
)
def test_a_class_may_hold_arrays_pictures_and_files(holder):
    fields = "\n    x: npt.NDArray[np.float32]\n    pictures: list[Image.Image]\n    note: File\n"
    handler = Handler(holder + fields + "def predict(s: Scan) -> Scan:\n    seen.append(s)\n    return s")
    reply = handler(form(("x", b"[1]"), ("pictures", "image/png", picture()), ("note", "text/csv", b"a"))).json
    assert (handler.module.seen[0].x.dtype, handler.module.seen[0].pictures[0].size) == ("float32", (3, 2))
    assert reply["x"] == [1] and reply["note"] == "data:text/csv;base64,YQ=="
    assert handler(as_json(reply)).json == reply


def test_a_model_may_hold_a_class_that_holds_a_file():
    handler = Handler("""
        class Page(BaseModel):
            scan: File
        class Book(BaseModel):
            pages: list[Page]
        def predict(book: Book): return book.pages[0].scan.content
    """)
    assert handler(as_json({"pages": [{"scan": "YQ=="}]})).body == b"a"


def test_a_request_parameter_is_no_field():
    handler = Handler("def predict(n: int, r: Request): return [n, r.id, r.headers['x-user'], r.is_cancelled()]")
    assert handler(as_json(1, X_User="a")).json == [1, "id-0", "a", False]


OPTIONS = """
class Inner(BaseModel):
    k: int = 1
@dataclasses.dataclass
class Options:
    top_k: int = 3
    inner: Optional[Inner] = None
def predict(options: Options): return options.top_k
"""


@pytest.mark.parametrize(
    "call, name",
    [
        (as_json({"topk": 1}), "topk"),
        (as_json({"options": {"top_k": 1}}), "options"),
        (as_json({"inner": {"K": 2}}), "inner.K"),
        (form(("topk", b"1")), "topk"),
    ],
)
def test_a_field_that_a_class_lacks_is_refused(call, name):
    handler = Handler(OPTIONS)
    assert [*handler(call).fields] == [name]
    assert handler.api.schema()["input"]["additionalProperties"] is False


@pytest.mark.parametrize("extra, kept", [("ignore", {"a": 1}), ("allow", {"a": 1, "b": 2})])
def test_a_class_may_ask_for_other_fields(extra, kept):
    handler = Handler(f"class A(BaseModel, extra='{extra}'):\n    a: int\ndef predict(all: list[A]): return all")
    assert handler(as_json([{"a": 1, "b": 2}])).json == [kept]
    assert handler.api.schema()["input"]["$defs"]["A"].get("additionalProperties") is not False


@pytest.mark.parametrize("annotation", ["str", "bytes", "File"])
def test_a_forgotten_body_is_not_taken_for_an_empty_one(annotation):
    handler = taking(annotation)
    assert "no body" in handler(request()).fields["body"]
    assert "not in the query" in handler(request(headers=[(QUERY_HEADER, b"value")])).fields["value"]
    assert handler(request("", "text/plain")).status == handler(form(("value", b""))).status == 200


def test_wrapped_text_is_refused_unless_it_is_labelled_as_text():
    handler, wrapped = taking("str", "value"), '{"value": "a"}'
    for call in request(wrapped), request(wrapped, "application/octet-stream"), ([], [("data", "", wrapped.encode())]):
        assert "no object around it" in handler(call).fields["body"]
    assert handler(request(wrapped, "text/plain")).json == wrapped
    assert handler(request('{"other": 1}')).json == '{"other": 1}'


@pytest.mark.parametrize("annotation", ["Request", "Optional[Request] = None", "Annotated[Request, 'a note']"])
def test_a_client_cannot_write_the_request_that_a_handler_sees(annotation):
    handler = Handler(f"def predict(a: int, b: int, request: {annotation}): return request.headers")
    call = as_json({"a": 1, "b": 2}, headers=[(QUERY_HEADER, b"trace")], x_user="ann")
    assert handler(call).json == {"content-type": "application/json", "x-user": "ann"}
    assert [*handler(as_json({"a": 1, "b": 2, "request": {"id": "", "headers": {}}})).fields] == ["request"]


def test_a_parameters_own_alias_is_its_field():
    handler = Handler("def predict(to: int, start: Annotated[int, Field(alias='from')] = 0): return to - start")
    assert handler(as_json({"from": 1, "to": 3})).json == 2


def test_an_iterable_is_validated_before_the_handler_takes_its_items():
    handler = Handler("from typing import Iterable\ndef predict(numbers: Iterable[int]): return sum(numbers)")
    assert handler(as_json([1, 2])).json == 3 and [*handler(as_json([1, "a"])).fields] == ["1"]


def test_half_of_an_emoji_is_the_clients_mistake():
    handler = Handler("def predict(texts: list[str], k: int = 1): return [len(text.encode()) for text in texts]")
    assert "surrogate" in handler(form(("texts", rb'["\ud83d"]'))).fields["texts"]
    assert handler(form(("texts", rb'["\ud83d\ude00", "\\ud83d"]'))).json == [4, 6]


@pytest.mark.parametrize(
    "signature, name", [("a: File", "a"), ("a: File, n: int = 0", "a"), ("a: list[File], n: int = 0", "a[0]")]
)
def test_a_file_keeps_its_name(signature, name):
    headers, inputs = form(("a", "text/csv", b"1"))
    call = [*headers, (FILES_HEADER, b'{"a": "rows.csv"}')], inputs
    assert Handler(f"def predict({signature}): return {name}.name")(call).json == "rows.csv"


FLOATS = """
@dataclasses.dataclass
class Point:
    x: float
    most: float = float("inf")
class Row(BaseModel):
    cells: list[Optional[float]] = []
    @field_validator("cells")
    def fill(cls, cells): return [float("nan") if cell is None else cell for cell in cells]
def predict(a: float = 0, least: float = -float("inf"), note: str = "", at: Optional[Point] = None, row: Row = Row()):
    return "served"
"""


@pytest.mark.parametrize(
    "call, name",
    [
        (request('{"a": NaN}', "application/json"), "a"),
        (request('{"a": 1e999}', "application/json"), "a"),
        (as_json({"a": "nan"}), "a"),
        (as_json({"at": {"x": float("inf")}}), "at.x"),
        (as_json({"row": {"cells": [1.0, -float("inf")]}}), "row.cells.1"),
        (form(("a", b"inf")), "a"),
    ],
)
def test_a_float_that_is_not_finite_is_the_clients_mistake(call, name):
    assert Handler(FLOATS)(call).fields == {name: "Input should be a finite number"}


def test_the_handlers_own_nan_and_infinity_are_not_refused():
    for body in (
        {"note": "NaN", "at": {"x": 1}},
        {"row": {"cells": [1e308, 1e308 / 2, 1.0]}},
        {"row": {"cells": [None]}},
    ):
        assert Handler(FLOATS)(as_json(body)).json == "served"
    assert [*taking("float")(request("NaN")).fields] == ["body"]
    assert taking("Annotated[float, Field(allow_inf_nan=True)]")(request("NaN")).json == "nan"


def test_a_file_that_is_sent_without_its_form_is_not_asked_to_be_text():
    handler = Handler("def predict(picture: Image.Image, top_k: int = 3): ...")
    refused = handler(request(b"\xff\xd8\xff", "image/jpeg"))
    assert refused.fields == {"body": "Input should be a JSON object, or a form with its fields"}
