"""What is checked in an instance that a handler returns, and what is left alone."""

import pytest

from support.typed import Handler, as_json, request

CLASSES = """
import pathlib, pydantic
from collections.abc import Sequence
from dataclasses import InitVar, dataclass, field
from typing import Generic, TypeVar
T = TypeVar("T")

@dataclass
class Row:
    count: Annotated[int, Field(ge=0)]
@dataclass
class Private(Row):
    secret: str = "s"
@dataclass(frozen=True, slots=True)
class Table:
    rows: Sequence[Row]
    next: Optional["Table"] = None
@dataclass
class Box(Generic[T]):
    value: T
@dataclass
class Vector:
    values: Annotated[np.ndarray, Array("int8", (2,))]
@dataclass
class Cat:
    type: Literal["cat"]
    metadata: int
@dataclass
class Dog:
    type: Literal["dog"]
Pet = Annotated[Cat | Dog, Field(discriminator="type")]
class Report(BaseModel):
    row: Row
    _hidden: int = 7
    @pydantic.computed_field
    def shown(self) -> int:
        return self._hidden
class Rows(pydantic.RootModel[list[Row]]): ...
@pydantic.dataclasses.dataclass
class Checked:
    row: Row

@dataclass
class Derived:
    share: float
    factor: InitVar[int]
    label: str = field(init=False, default="")
    def __post_init__(self, factor):
        self.share *= factor
        self.label = f"{self.share}%"
@dataclass
class Converted:
    doubled: Annotated[int, pydantic.AfterValidator(lambda n: 2 * n)]
    content: Base64Bytes
    path: pathlib.Path
class Percent(BaseModel):
    value: float
    @pydantic.model_validator(mode="after")
    def scale(self):
        self.value *= 100
        return self
@dataclass
class Loose:
    error: str = None
class Named(BaseModel):
    top_score: float = Field(0, alias="topScore")
"""


def giving(annotation, result):
    return Handler(f"{CLASSES}def predict() -> {annotation}: return {result}")(request())


@pytest.mark.parametrize(
    "annotation, result, said",
    [
        ("Row", "Row('many')", "count: Input should be a valid integer"),
        ("Row", "Row(None)", "count: Input should be a valid integer"),
        ("Row", "Row(-1)", "count: Input should be greater than or equal to 0"),
        ("dict[str, list[Row]] | None", "{'a': [Row(1), Row(0.5)]}", "a.1.count"),
        ("Table", "Table([], Table([Row(-1)]))", "next.rows.0.count"),
        ("Box[str]", "Box(1)", "value: Input should be a valid string"),
        ("Vector", "Vector(np.ones(3))", "values: Input should have the shape [2]"),
        ("Pet", "Cat('cat', 'a')", "cat.metadata"),
        ("Report", "Report(row=Row(-1))", "row.count"),
        ("Report", "{'row': Row(-1)}", "row.count"),
        ("Rows", "Rows([Row(-1)])", "0.count"),
        ("Checked", "Checked(Row(-1))", "row.count"),
        ("Loose", "Loose(1)", "error: Input should be a valid string"),
        ("Iterator[Row]", "iter([Row(-1)])", "count"),
    ],
)
def test_a_dataclass_with_a_wrong_value_fails_wherever_it_stands(annotation, result, said):
    assert said in giving(annotation, result).bad_result


@pytest.mark.parametrize(
    "annotation, result, body",
    [
        ("Row", "Row(np.float32(2))", '{"count":2}'),
        ("Box[list[float]]", "Box(np.ones(1, int))", '{"value":[1.0]}'),
        ("Table", "Table([{'count': 1, 'secret': 's'}])", '{"rows":[{"count":1}],"next":null}'),
        ("Row | str", "Private(np.int64(1))", '{"count":1}'),
        ("Row | Private", "Private(1)", '{"count":1,"secret":"s"}'),
        ("Private | Row", "Row(1)", '{"count":1}'),
        ("Pet", "Dog('dog')", '{"type":"dog"}'),
        ("Report", "Report(row=Row('1'))", '{"row":{"count":1},"shown":7}'),
        ("Named", "{'top_score': 1}", '{"topScore":1.0}'),
        ("Named", "{'topScore': 1}", '{"topScore":1.0}'),
        ("list[bool | int | float]", "[np.True_, np.int64(2**53 + 1)]", "[true,9007199254740993]"),
        ("list[int]", "np.array([2**53 + 1, 2**64 - 1], 'uint64')", "[9007199254740993,18446744073709551615]"),
        ("dict[int, int | None]", "{np.int64(2**53 + 1): None}", '{"9007199254740993":null}'),
        ("Row", "Row(np.int64(2**53 + 1))", '{"count":9007199254740993}'),
        ("list[int | str | float | bool]", "['1', 1.0, 1, True]", '["1",1.0,1,true]'),
        ("Loose", "Loose()", '{"error":null}'),
    ],
)
def test_a_value_is_sent_as_its_declared_type(annotation, result, body):
    assert giving(annotation, result).body.decode() == body


@pytest.mark.parametrize(
    "annotation, result, body",
    [
        ("Derived", "Derived(0.5, 100)", '{"share":50.0,"label":"50.0%"}'),
        ("Converted", "Converted(1, b'abcd', pathlib.Path('a'))", '{"doubled":1,"content":"YWJjZA==","path":"a"}'),
        ("Percent", "Percent(value=0.5)", '{"value":50.0}'),
        ("list[Percent]", "[Percent(value=0.5), {'value': 0.5}]", '[{"value":50.0},{"value":50.0}]'),
        ("Box[Percent]", "Box(Percent(value=0.5))", '{"value":{"value":50.0}}'),
    ],
)
def test_the_handlers_own_code_does_not_run_on_an_instance_again(annotation, result, body):
    assert giving(annotation, result).body.decode() == body


def test_the_handlers_instance_is_not_changed():
    handler = Handler(f"{CLASSES}kept = Row('1')\ndef predict(n: int) -> Row: return kept")
    assert handler(as_json(0)).json == {"count": 1} and handler.module.kept.count == "1"
