"""hf:// addresses, against a Hub on loopback."""

import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest
from harness import wait_for

from stoker.domain.errors import ArchiveNotFound, StokerError
from stoker.domain.spec import Registration
from stoker.domain.tasks import CannotServe
from stoker.store.hub import split_address
from stoker.store.hub_download import wanted_files
from support.archives import make_store
from support.hub import Hub

CLASSIFIER = {"config.json": {"architectures": ["BertForSequenceClassification"]}, "model.safetensors": "first"}
MODEL = Registration("hf://acme/mood", from_command_line=True)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    hub = Hub()
    for name, value in hub.variables(tmp_path / "cache").items():
        monkeypatch.setenv(name, value)
    yield hub
    hub.close()


def files_of(package):
    return sorted(path.name for path in package.directory.iterdir())


@pytest.mark.parametrize(
    ("url", "parts"),
    [("hf://a/b.c", ("a/b.c", "main")), ("hf://a/b/", ("a/b", "main")), ("hf://a/b@refs/pr/1", ("a/b", "refs/pr/1"))],
)
def test_an_address_has_an_id_and_a_revision(url, parts):
    assert split_address(url) == parts


@pytest.mark.parametrize("url", ["hf://gpt2", "hf://a/b/model.onnx", "hf://a/b@", "hf://a/b@x/../y", "hf://a/b c"])
def test_any_other_address_is_refused_with_the_form(url):
    with pytest.raises(CannotServe, match="Write hf://ORG/NAME or hf://ORG/NAME@REVISION"):
        split_address(url)


def test_one_copy_of_the_weights_is_fetched_and_it_comes_last():
    shards = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
    wanted = ["config.json", "spiece.model", "1_Pooling/config.json", *shards, "2_Dense/pytorch_model.bin"]
    others = ["pytorch_model.bin", "tf_model.h5", "model.fp16.safetensors", "onnx/config.json", "training_args.bin"]
    found = wanted_files(
        [*others, "requirements.txt", "MAR-INF/MANIFEST.json", "modeling.py", *wanted], with_code=False
    )
    assert sorted(found[:3]) == sorted(wanted[:3]) and sorted(found[3:]) == sorted(wanted[3:])


def test_a_repositorys_code_stays_out_unless_it_is_asked_for_even_if_the_cache_has_it(hub, store):
    hub.push("acme/mood", CLASSIFIER | {"handler.py": "", "model-config.yaml": "pythonExecutable: ./x"})
    trusted, plain = store.open(MODEL, remote_code=True), store.open(MODEL)
    assert files_of(trusted) == ["config.json", "handler.py", "model.safetensors"]
    assert files_of(plain) == ["config.json", "model.safetensors"]
    for package in (trusted, plain):
        assert (package.name, package.handler, package.model_yaml) == ("mood", "stoker.tasks.text_classification", {})
    plain.discard()
    assert not plain.directory.exists() and (trusted.directory / "model.safetensors").read_text() == "first"


def test_a_model_that_is_opened_again_keeps_its_commit_and_needs_no_network(hub, store, caplog):
    commit = hub.push("acme/mood", CLASSIFIER)
    origin = store.open(MODEL).origin
    assert origin.location == f"hf://acme/mood@{commit}"
    hub.push("acme/mood", CLASSIFIER | {"model.safetensors": "second"})

    def weights(registration):
        return (store.open(registration).directory / "model.safetensors").read_text()

    assert [weights(MODEL), weights(replace(MODEL, origin=origin))] == ["second", "first"]
    hub.close()
    assert [weights(MODEL), weights(replace(MODEL, origin=origin))] == ["second", "first"]
    assert "The Hub cannot be reached, so acme/mood is served as it is in the cache." in caplog.text


@pytest.mark.parametrize(
    ("url", "problem", "fix"),
    [
        (
            "hf://acme/typo",
            "The Hub has no public model acme/typo.",
            "Check the name. If the model is private, set HF_TOKEN",
        ),
        ("hf://acme/mood@v9", "acme/mood has no revision v9.", "Name a branch, tag or commit"),
        ("hf://acme/gated", "acme/gated is gated", "/acme/gated, and set HF_TOKEN"),
        ("hf://acme/boxes", "acme/boxes is a DetrForObjectDetection, for which Stoker has no task.", "Write a handler"),
        ("hf://acme/forest", "acme/forest holds no model that transformers can load", "serve the file"),
    ],
)
def test_a_model_that_cannot_be_served_gets_its_fix_before_any_weights_are_fetched(hub, store, url, problem, fix):
    hub.push("acme/mood", CLASSIFIER)
    hub.push("acme/gated", CLASSIFIER)
    hub.gated.add("acme/gated")
    hub.push("acme/boxes", CLASSIFIER | {"config.json": {"architectures": ["DetrForObjectDetection"]}})
    hub.push("acme/forest", {"config.json": {}, "model.joblib": ""})
    with pytest.raises(CannotServe) as refusal:
        store.open(replace(MODEL, url=url))
    assert refusal.value.message.startswith(problem) and fix in refusal.value.cause
    assert "model.safetensors" not in hub.fetched


def test_a_download_shows_its_progress_and_ends_with_the_server_and_its_half_is_never_served(hub, store, caplog):
    caplog.set_level(logging.INFO)
    hub.push("acme/mood", CLASSIFIER | {"model.safetensors": bytes(3_000_000)})
    hub.flowing.clear()
    before = psutil.Process().children()
    with ThreadPoolExecutor() as pool:
        opening = pool.submit(store.open, MODEL)
        try:
            wait_for(lambda: "Downloading acme/mood: 0 of 3 MB" in caplog.text, "a line of progress")
        finally:
            store.stop()
        with pytest.raises(StokerError, match="The server is shutting down"):
            opening.result()
    assert psutil.Process().children() == before
    hub.close()
    store._scratch.stopping.clear()
    with pytest.raises(CannotServe, match=r"acme/mood is not in the cache, and http://\S+ did not give it"):
        store.open(MODEL)


def test_a_register_call_needs_allowed_urls_and_its_snapshot_comes_back(hub, folder, scratch):
    commit = hub.push("acme/mood", CLASSIFIER)
    with pytest.raises(ArchiveNotFound, match="does not match any allowed URL"):
        make_store(folder, scratch, allowed_urls=["https://.*"]).open(Registration("hf://acme/mood"))
    allowing = make_store(folder, scratch, allowed_urls=["hf://acme/mood"])
    with pytest.raises(ArchiveNotFound):
        allowing.open(Registration("hf://acme/mood@refs/pr/1"))
    with pytest.raises(ArchiveNotFound):
        allowing.open(Registration("hf://acme/mood@refs/pr/1", at_startup=True))
    assert allowing.open(Registration(f"hf://acme/mood@{commit}", at_startup=True)).name == "mood"
