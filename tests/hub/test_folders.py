"""Folders that the libraries saved, and the mistakes that they can hold. The models are tiny, so each loads at once."""

import json
import shutil

import numpy as np
import pytest
import transformers
from harness import wait_for
from sentence_transformers import SentenceTransformer

from support.hub import Hub
from support.server import Stoker

SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
REMOTE_CODE = """
import transformers

class Config(transformers.BertConfig):
    model_type = "home_made"

class Model(transformers.BertForSequenceClassification):
    config_class = Config
"""


def save(folder, model_class, tokenizer=True, **config):
    model_class(model_class.config_class(**SIZES, initializer_range=0.5, **config)).save_pretrained(folder)
    if tokenizer:
        words = transformers.AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
        words.model_max_length = int(1e30)  # what a tokenizer has that was saved with no limit
        words.save_pretrained(folder)
    return folder


def edit(file, **keys):
    file.write_text(json.dumps(json.loads(file.read_text()) | keys))


def with_remote_code(folder):
    (save(folder, transformers.BertForSequenceClassification) / "home_made.py").write_text(REMOTE_CODE)
    classes = {"AutoConfig": "home_made.Config", "AutoModelForSequenceClassification": "home_made.Model"}
    edit(folder / "config.json", model_type="home_made", auto_map=classes)
    return folder


@pytest.fixture(scope="module")
def server():
    with Stoker() as server:
        models = server.root / "models"
        headless = save(models / "headless", transformers.BertModel)
        edit(headless / "config.json", architectures=["BertForSequenceClassification"])
        shutil.copytree(headless, models / "headless_reranker")
        edit(models / "headless_reranker/config.json", id2label={"0": "x"}, sentence_transformers={})
        save(models / "wordless", transformers.BertForTokenClassification, tokenizer=False)
        (with_remote_code(models / "remote") / "model-config.yaml").write_text("trustRemoteCode: true")
        save(
            models / "roberta",
            transformers.RobertaForSequenceClassification,
            max_position_embeddings=12,
            vocab_size=30522,
        )
        # ELECTRA is not exported to ONNX, so this one stays on torch.
        encoder = save(server.root / "encoder", transformers.ElectraModel, embedding_size=8)
        prompts = {"prompts": {"query": "Find this: "}, "default_prompt_name": "query"}
        SentenceTransformer(str(encoder), truncate_dim=5, **prompts).save(
            str(models / "prompted"), create_model_card=False
        )
        (models / "prompted/model-config.yaml").write_text("truncate: true")
        server.serve(*models.iterdir())
        yield server


@pytest.mark.parametrize(
    ("model", "cause", "advice"),
    [
        ("headless", "no weights for classifier.bias, classifier.weight, so its answers would be random", "trained"),
        ("headless_reranker", "no weights for classifier.bias, classifier.weight", "trained"),
        ("wordless", "no vocabulary", "tokenizer.save_pretrained"),
        ("remote", "needs Python code of its own", "--trust-remote-code"),
    ],
)
def test_a_model_that_would_answer_wrongly_or_run_code_is_refused_with_the_fix(server, model, cause, advice):
    [incident] = wait_for(lambda: server.incidents(model), "its incident")
    assert cause in incident["cause"] and advice in incident["advice"]


def test_the_limit_comes_from_the_model_where_the_tokenizer_has_none(server):
    server.wait_ready("roberta")
    fits, over = (server.predict("roberta", json={"text": "word " * count}) for count in (8, 9))
    assert (fits.status_code, over.status_code) == (200, 422) and "reads at most 10" in over.text
    assert server.predict("roberta", json={"text": "word " * 9, "truncate": True}).json() == fits.json()


def test_a_models_prompt_dimensions_and_yaml_apply(server):
    server.wait_ready("prompted")
    library, texts = SentenceTransformer(str(server.root / "models/prompted")), ["a cat", "word " * 600]
    found = server.predict("prompted", json={"text": texts}).json()
    np.testing.assert_allclose(found, [library.encode(text) for text in texts], atol=1e-5)


def test_an_archive_from_the_hub_passes_its_check_with_no_hub_and_runs_its_code_when_asked(fresh):
    folder, hub = with_remote_code(fresh.root / "remote"), Hub()
    hub.push("acme/remote", {file.name: file.read_bytes() for file in folder.iterdir()})
    fresh.env |= hub.variables(fresh.root / "cache")
    try:
        packed = fresh.run("stoker", "archive", "hf://acme/remote", "--trust-remote-code")
    finally:
        hub.close()
    assert packed.returncode == 0, packed.stdout
    shutil.rmtree(fresh.root / "cache")
    checked = fresh.run("stoker", "check", "remote.mar", "--trust-remote-code")
    assert checked.returncode == 0 and "A worker loaded" in checked.stdout, checked.stdout


def test_a_server_with_only_a_missing_model_ends_with_the_fix(fresh):
    hub = Hub()
    fresh.env |= hub.variables(fresh.root / "cache")
    try:
        addresses = [f"{api}_address={getattr(fresh, api).url}" for api in ("inference", "management", "metrics")]
        ended = fresh.run("stoker", "serve", "hf://acme/typo", *(f"--set={address}" for address in addresses))
    finally:
        hub.close()
    assert ended.returncode == 1 and "typo cannot be served" in ended.stdout
    assert ended.stdout.count("Check the name. If the model is private, set HF_TOKEN") == 1
