"""Which handlers are typed, and what is refused because it could be either kind."""

import pytest

from stoker.worker.apis.typed.entry import Unservable, typed_entry
from support.typed import Handler, as_json, module_of

TYPED = "class Churn:\n    def predict(self, n: int) -> int: return n\n"
FUNCTION = "def predict(n: int) -> int: return n\n"


@pytest.mark.parametrize(
    "source, name",
    [
        (TYPED + "def handle(data, context): pass", "h.py"),
        (FUNCTION + "def handle(data, context): pass", "h.py"),
        (FUNCTION + "class H:\n    def handle(self, data, context): pass", "h.py"),
        (TYPED + "    def load(self): pass\n    def handle(self, data, context): pass", "h.py"),
        (TYPED + "    def handle(self, data, context): pass", "h.py:Churn"),
        ("from mms.model_service.model_service import ModelService\nclass S(ModelService):\n def predict(s): 0", "h"),
        ("from sklearn.linear_model import Ridge", "h.py"),
        ("def predict(data, context): pass", "h.py:predict"),
        ("def predict(data, context): pass", "h.py"),
        ("def predict(a, b): pass", "h.py:predict"),
        ("def predict(rows: list[dict], c: Any): pass", "h.py:predict"),
        ("def predict(rows: 'Optional[List[Row]]', context: 'Missing'): pass", "h.py:predict"),
        ("def predict(*given): pass", "h.py:predict"),
        (FUNCTION + "def run(data, context): pass", "h.py:run"),
    ],
)
def test_what_torchserve_or_mms_could_run_is_never_typed(source, name):
    assert typed_entry(module_of(source), name) is None


@pytest.mark.parametrize(
    "source, name",
    [
        (TYPED, "h.py"),
        (FUNCTION, "h.py"),
        ("# postponed\n" + TYPED + "Alias = Churn", "h.py"),
        (TYPED + "@dataclasses.dataclass\nclass User:\n    handle: str = ''", "h.py"),
        (TYPED + "class Net:\n    def __init__(self, size): pass\n    def predict(self, x): pass", "h.py"),
        ("class Base:\n    def predict(self, n: int): return 0\n" + TYPED.replace("Churn", "Churn(Base)"), "h.py"),
        (TYPED + "def predict(n: int): return 0", "h.py:Churn"),
        (TYPED + "def handle(data, context): pass", "h.py:Churn"),
        (FUNCTION + TYPED.replace("return n", "return 0"), "h.py:predict"),
        ("def predict(n: int, request: Request): return n", "h.py:predict"),
        ("from json import load\n" + FUNCTION, "h.py"),
        ("def load():\n    seen.append(7)\ndef predict(n: int): return seen[0]", "h.py"),
        ("class H:\n async def load(s, context): s.n = 7 * bool(context)\n def predict(s, n: int): return s.n", "h"),
    ],
)
def test_the_handler_is_found(source, name):
    assert Handler(source, name)(as_json(7)).json == 7


def test_a_field_may_be_named_context():
    handler = Handler("def predict(question: str, context: str) -> str: return context")
    assert handler(as_json({"question": "a", "context": "b"})).json == "b"


def test_load_may_set_a_function_whose_types_depend_on_the_model():
    source = TYPED + "    def load(self):\n        def predict(text: str): return text\n        self.predict = predict"
    assert Handler(source)(as_json("a")).json == "a"


@pytest.mark.parametrize(
    "source, said",
    [
        (TYPED + FUNCTION, "as handler.py:Churn or handler.py:predict"),
        (TYPED + TYPED.replace("Churn", "Net"), "Each of Churn, Net could be the handler"),
        (TYPED + "    def initialize(self, context): pass", "rename initialize to load"),
        ("class H:\n    def predict(self, data: list, ctx): pass", "Define handle(batch, context)"),
        (TYPED + "    def predict_batch(self, n: list[int]): pass", "both predict and predict_batch"),
        (TYPED + "    def __init__(self, path): pass", "cannot be made without arguments"),
        (TYPED + "    def load(self, path): pass", "load takes path"),
        ("def predict(text): pass", "text of predict has no annotation"),
        ("def predict(**fields: int): pass", "cannot be passed by name"),
        ("def predict_batch(text: str): pass", "not annotated as a list"),
        ("def predict(a: 'Missing'): pass", "'Missing' is not defined"),
        ("class Thing: pass\ndef predict(a: Thing): pass", "Thing"),
    ],
)
def test_what_is_ambiguous_or_cannot_work_is_refused_with_the_fix(source, said):
    with pytest.raises(Unservable) as refused:
        Handler(source)
    assert said in str(refused.value)
