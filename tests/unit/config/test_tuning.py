import pytest

from stoker.config.settings import Profile, Settings
from stoker.config.startup import startup_registrations
from stoker.config.tuning import resolve_tuning
from stoker.domain.errors import ConfigError
from stoker.domain.spec import Registration


def resolve(yaml=None, settings=None, handler="handler.py", gpus=0, **registration):
    wish = Registration("m.mar", **registration)
    return resolve_tuning(settings or Settings(), wish, "m", "1.0", handler, yaml or {}, gpus or 8, gpus)


def workers(*args, **options):
    tuning, _ = resolve(*args, **options)
    return tuning.min_workers, tuning.max_workers


def with_models(**entry):
    return Settings(models={"m": {"1.0": entry}})


def test_a_model_gets_workers_unasked_only_at_start():
    assert workers() == (0, 0)
    assert workers(at_startup=True) == (8, 8)
    assert workers(settings=Settings(default_workers_per_model=3)) == (3, 3)


def test_stoker_serve_starts_a_worker_for_each_gpu():
    settings = Settings(profile=Profile.STOKER)
    assert workers({}, settings, at_startup=True) == (1, 1)
    assert workers({}, settings, at_startup=True, gpus=4) == (4, 4)
    assert workers({"deviceIds": [1, 2]}, settings, at_startup=True, gpus=4) == (2, 2)
    assert workers({"torchrun": {"nproc-per-node": 4}}, settings, at_startup=True, gpus=4) == (1, 1)


def test_either_worker_bound_works_alone():
    assert workers({"minWorkers": 3}, initial_workers=0) == (3, 3)
    assert workers({"maxWorkers": 2}, at_startup=True) == (2, 2)
    assert workers({"maxWorkers": 4}, initial_workers=1) == (1, 4)
    assert workers({"minWorkers": 3, "maxWorkers": 4}, pinned={"min_workers": 0, "max_workers": 0}) == (0, 0)


def test_torchserves_readings_of_worker_counts_are_kept():
    assert workers({"minWorkers": 0, "maxWorkers": 3}, at_startup=True) == (1, 3)
    assert workers({}, with_models(minWorkers=1, maxWorkers=2), at_startup=True) == (1, 2)
    assert workers({}, with_models(minWorkers=1, maxWorkers=2)) == (0, 0)


def test_crossed_worker_bounds_are_ignored_with_a_warning():
    tuning, (warning,) = resolve({"minWorkers": 3, "maxWorkers": 2}, initial_workers=1)
    assert (tuning.min_workers, tuning.max_workers) == (1, 1)
    assert "less than minWorkers" in warning


def test_register_parameters_come_first_for_batching_and_last_for_timeouts():
    asked = {"batching": {"batch_size": 4}, "timeouts": {"response_timeout": 4, "startup_timeout": 4}}
    tuning, _ = resolve({"batchSize": 2}, with_models(responseTimeout=3, maxBatchDelay=3), **asked)
    assert (tuning.batch_size, tuning.max_batch_delay, tuning.response_timeout, tuning.startup_timeout) == (4, 3, 3, 4)


def test_a_yaml_that_names_no_timeout_resets_none():
    assert resolve({"batchSize": 2}, Settings(default_response_timeout=900))[0].response_timeout == 900


def test_our_keys_have_two_spellings_and_values_may_be_quoted():
    yaml = {"preload_model": "True", "maxWorkerMemory": "1Gi", "maxBatchDelay": "auto", "batchSize": "4"}
    tuning, warnings = resolve(yaml)
    assert (tuning.preload_model, tuning.max_worker_memory) == (True, 2**30)
    assert (tuning.max_batch_delay, tuning.batch_size, warnings) == (None, 4, [])


def test_built_in_handlers_are_idempotent_unless_the_yaml_says_not():
    assert not resolve()[0].idempotent
    assert resolve(handler="image_classifier")[0].idempotent
    assert not resolve({"idempotent": False}, handler="image_classifier")[0].idempotent


@pytest.mark.parametrize(
    ("file", "idempotent"),
    [("image_classifier.py", False), ("image_classifier/__init__.py", False), ("image_classifier.pt", True)],
)
def test_a_users_module_with_a_built_in_handlers_name_is_not_idempotent(tmp_path, file, idempotent):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).touch()
    tuning, _ = resolve_tuning(Settings(), Registration("m"), "m", "1", "image_classifier", {}, 1, directory=tmp_path)
    assert tuning.idempotent is idempotent


@pytest.mark.parametrize("value", ["many", -1, True, 1.5, [1], {"a": 1}])
def test_a_value_of_the_wrong_type_is_ignored_with_a_warning(value):
    tuning, (warning,) = resolve({"batchSize": value})
    assert tuning.batch_size == 1
    assert "batchSize" in warning


def test_only_near_misses_among_the_handlers_keys_get_a_warning():
    _, (warning,) = resolve({"handler": {}, "pt2": "x", "max_length": 1, 5: 6, "minworkers": 2})
    assert "Did you mean minWorkers?" in warning


def test_load_models_items_may_be_named():
    items = ("a.mar", "b = c.mar", "http://host/d.mar?v=1", "runs/n=3")
    found = [(each.name, each.url) for each in startup_registrations(Settings(load_models=items))]
    assert found == [(None, "a.mar"), ("b", "c.mar"), (None, "http://host/d.mar?v=1"), (None, "runs/n=3")]


def test_all_takes_the_stores_archives_and_folders(tmp_path):
    for name in ("a.mar", "b.tar.gz", ".c.mar", "notes.txt"):
        (tmp_path / name).touch()
    for name in ("d", "lost+found", "__MACOSX"):
        (tmp_path / name).mkdir()
    found = startup_registrations(Settings(load_models=("ALL",), model_store=tmp_path))
    assert [each.url for each in found] == ["a.mar", "b.tar.gz", "d"]
    with pytest.raises(ConfigError, match="absent"):
        startup_registrations(Settings(load_models=("all",), model_store=tmp_path / "absent"))


@pytest.mark.parametrize(
    ("cpu_share", "yaml", "workers"),
    [(0, {}, 1), (2, {}, 2), (64, {}, 4), (64, {"maxWorkers": 2}, 2), (64, {"maxWorkers": 8, "autoscale": True}, 1)],
)
def test_stoker_serve_starts_a_worker_for_each_cpu_of_a_models_share_up_to_four(cpu_share, yaml, workers):
    settings, wish = Settings(profile=Profile.STOKER), Registration("m", at_startup=True)
    assert resolve_tuning(settings, wish, "m", "1.0", "h.py", yaml, 64, 0, cpu_share)[0].min_workers == workers


def test_a_tasks_own_tuning_yields_to_whatever_the_operator_has_changed():
    def sizes(*args, **options):
        tuning, _ = resolve(*args, handler="stoker.tasks.embeddings", **options)
        return tuning.batch_size, tuning.max_request_size

    assert sizes() == (16, 32 << 20)
    assert sizes({"batchSize": 2}, Settings(max_request_size=1000)) == (2, 1000)
    assert sizes(settings=with_models(batchSize=3)) == (3, 32 << 20)


def test_predict_batch_gets_batches_that_never_wait_unless_somebody_says_otherwise(tmp_path):
    (tmp_path / "handler.py").write_text("def predict_batch(texts: list[str]): ...")

    def batching(yaml=(), settings=None, **registration):
        wish = Registration("m.mar", **registration)
        tuning, _ = resolve_tuning(
            settings or Settings(), wish, "m", "1.0", "handler.py", dict(yaml), 1, directory=tmp_path
        )
        return tuning.batch_size, tuning.max_batch_delay

    assert batching() == (8, None)
    assert batching({"maxBatchDelay": 5}) == batching(settings=Settings(default_max_batch_delay=5)) == (8, 5)
    assert batching({"batchSize": 1}) == batching(pinned={"batch_size": 1}) == (1, 100)
