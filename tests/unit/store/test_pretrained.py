import re

import pytest

from stoker.domain.errors import ConfigError
from stoker.domain.tasks import CannotServe
from stoker.store.pretrained import require, task_of
from stoker.store.targets import expand_target
from support.hub import as_bytes

ONE_SCORE = {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "LABEL_0"}}


def config(architecture, **more):
    return {"config.json": {"architectures": [architecture], **more}}


@pytest.fixture
def saved(tmp_path):
    def saved(files):
        (folder := tmp_path / "saved").mkdir()
        for name, content in files.items():
            (folder / name).write_bytes(as_bytes(content))
        return folder

    return saved


@pytest.mark.parametrize(
    ("files", "task"),
    [
        (config("BertModel") | {"modules.json": [{}]}, "embeddings"),
        (config("Qwen3ForCausalLM") | {"modules.json": [{}]}, "embeddings"),
        (config("BertForSequenceClassification"), "text-classification"),
        (
            config("BertForSequenceClassification", sentence_transformers={}, id2label=dict.fromkeys("012")),
            "text-classification",
        ),
        ({"config.json": ONE_SCORE | {"sentence_transformers": {}}}, "reranking"),
        ({"config.json": ONE_SCORE, "README.md": "---\r\npipeline_tag: text-ranking\r\n---"}, "reranking"),
        (
            {
                "config.json": ONE_SCORE,
                "modules.json": [{}],
                "config_sentence_transformers.json": {"model_type": "CrossEncoder"},
            },
            "reranking",
        ),
        (config("BertForTokenClassification"), "token-classification"),
        (config("ViTForImageClassification"), "image-classification"),
        (config("WhisperForConditionalGeneration"), "speech-to-text"),
        (config("GPT2LMHeadModel"), "text-generation"),
    ],
)
def test_the_files_say_the_task(saved, files, task):
    assert task_of(saved(files), "m").name == task


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"config.json": ONE_SCORE}, "m gives one score.* Add --task text-classification or --task reranking"),
        (config("BertForMaskedLM"), "neither a head .* nor the modules.json"),
        (config("T5ForConditionalGeneration"), "m is a T5ForConditionalGeneration, for which Stoker has no task"),
        (config("Qwen3ForCausalLM") | {"README.md": "---\npipeline_tag: text-ranking\n---"}, "its card says"),
        ({"modules.json": [{}], "config_sentence_transformers.json": {"model_type": "SparseEncoder"}}, "SparseEncoder"),
        ({"config.json": "{"}, "no config.json that names its architecture"),
    ],
)
def test_files_that_leave_a_doubt_are_refused(saved, files, message):
    with pytest.raises(CannotServe) as refusal:
        task_of(saved(files), "m")
    assert re.search(message, str(refusal.value))


@pytest.mark.parametrize(
    ("code", "handler"),
    [
        ({}, None),
        ({"train_script.py": "import torch\nclass Trainer:\n    def train(self): ..."}, None),
        ({"modeling_x.py": "class X:\n    def predict(self): ..."}, None),
        ({"handler.py": ""}, "handler.py"),
        ({"serve.py": "def handle(batch, context): ..."}, "serve.py"),
        ({"serve.py": "class Mood:\n    def predict(self, text: str): ..."}, "serve.py"),
        ({"serve.py": "from company import handle"}, "serve.py"),
        ({"serve.py": "from company import Base\nclass Mood(Base): ..."}, "serve.py"),
        ({"serve.py": "def handle("}, "serve.py"),
    ],
)
def test_a_handler_beside_the_weights_is_served_and_other_code_is_not_taken_for_one(saved, store, code, handler):
    folder = saved(config("BertForTokenClassification", auto_map={"AutoModel": "modeling_x.X"}) | code)
    [registration] = expand_target(str(folder))
    assert store.open(registration).handler == (handler or "stoker.tasks.token_classification")


@pytest.mark.parametrize(("file", "handler"), [("m.onnx", "stoker.tasks.onnx"), ("m.joblib", "stoker.tasks.joblib")])
def test_a_model_file_is_served_alone_or_as_its_folder_and_is_never_removed(saved, store, file, handler):
    folder = saved({file: "", "model-config.yaml": "minWorkers: 3"})
    alone, whole = (store.open(*expand_target(str(path))) for path in (folder / file, folder))
    assert (alone.name, alone.handler, alone.model_yaml) == ("m", handler, {})
    assert (whole.name, whole.handler, whole.model_yaml) == ("saved", handler, {"minWorkers": 3})
    alone.discard()
    assert (folder / file).exists()


def test_of_two_model_files_neither_is_chosen(saved, store):
    with pytest.raises(CannotServe, match=r"could be any of a\.onnx, b\.joblib"):
        store.open(*expand_target(str(saved({"a.onnx": "", "b.joblib": ""}))))


def test_a_task_that_is_named_settles_a_doubt_and_never_replaces_a_handler(saved, store):
    folder = saved({"config.json": ONE_SCORE})
    assert store.open(*expand_target(str(folder), "reranking")).handler == "stoker.tasks.reranking"
    (folder / "handler.py").touch()
    with pytest.raises(ConfigError, match="--task does not apply"):
        expand_target(str(folder), "reranking")


def test_a_missing_library_names_the_extra():
    with pytest.raises(CannotServe, match="m needs no_such_library, which") as refusal:
        require(["json", "no_such_library"], "m")
    assert "pip install '.[hf]'" in refusal.value.cause
