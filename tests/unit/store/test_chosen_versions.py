"""The stored choices of default version and rollout. If a sample stops opening, mend the code and never the sample."""

import json
import shutil
from pathlib import Path

import pytest

from stoker.config.load import load_settings
from stoker.config.settings import Profile
from stoker.config.startup import startup_registrations
from stoker.domain.errors import ConfigError
from stoker.domain.rollout import Plan
from stoker.domain.spec import Registration, SavedModel
from stoker.store.chosen_versions import ChosenVersionsFile

SAMPLES = Path(__file__).parents[2] / "samples" / "rollouts"
PLAN = Plan(12.5, shadow=False, step_seconds=60, step_requests=200, workers=2)


def saved(version, is_default, is_named=True):
    wish = Registration(f"{version}.mar", at_startup=is_named)
    return SavedModel(version, wish, None, None, is_default, is_chosen=True)


def test_the_sample_of_versions_json():
    choice = ChosenVersionsFile(SAMPLES).read()["m"]
    assert choice[:6] == ("2.0", "1.0", "3.0", PLAN, {"1.0": "store/m.mar"}, None)
    assert [(wish.name, wish.version, wish.url, wish.pinned["min_workers"]) for wish in choice.added] == [
        ("m", "2.0", "m_2.0.mar", 1),
        ("m", "3.0", "m_3.0.mar", 2),
    ]


def test_the_sample_of_a_snapshot_with_a_rollout():
    (path,) = SAMPLES.glob("*.cfg")
    wishes = startup_registrations(load_settings(Profile.TORCHSERVE, file=path, environ={}))
    assert [(wish.version, wish.was_default, wish.make_default, wish.rollout) for wish in wishes] == [
        ("1.0", True, False, None),
        ("2.0", False, True, None),
        ("3.0", False, False, PLAN),
    ]


def test_another_servers_models_are_kept_and_an_unregistered_one_is_not(tmp_path):
    shutil.copy(SAMPLES / "versions.json", tmp_path)
    file = ChosenVersionsFile(tmp_path)
    file.write("startup", {"other": (saved("1", False), saved("2", True))})
    assert {name: choice.default for name, choice in file.read().items()} == {"m": "2.0", "other": "2"}
    file.write("snapshot", {})
    assert list(file.read()) == ["m"]


def test_nothing_is_written_until_a_named_models_default_is_chosen(tmp_path):
    models = {"a": (saved("1", True)._replace(is_chosen=False),), "b": (saved("1", True, is_named=False),)}
    ChosenVersionsFile(tmp_path).write("startup", models)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        json.dumps({"format": 2, "models": {}}),
        json.dumps({"format": 1, "models": {"m": {"1": {"namedAs": "m.mar"}}}}),
        json.dumps({"format": 1, "models": {"m": {"1": {"namedAs": "m.mar", "defaultVersion": True, "rollout": 5}}}}),
    ],
)
def test_a_file_that_cannot_be_read_stops_the_start(tmp_path, text):
    (tmp_path / "versions.json").write_text(text)
    with pytest.raises(ConfigError, match=r"Cannot read .*versions\.json .* To start without it, remove it\."):
        ChosenVersionsFile(tmp_path).read()
