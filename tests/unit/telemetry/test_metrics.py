import logging
import os
import re
from pathlib import Path

import pytest
from harness import wait_for
from prometheus_client.parser import text_string_to_metric_families

from stoker.config.settings import Settings
from stoker.domain.gpu import GpuUsage
from stoker.domain.incident import Evidence, Incident, Kind, Outlook, Phase
from stoker.domain.spec import ModelSpec, Registration, Tuning
from stoker.domain.status import ModelState, ModelStatus, WorkerState, WorkerStatus
from stoker.telemetry import handler_series, host
from stoker.telemetry.hub import Telemetry

MODEL = [("ModelName", "m"), ("Level", "Model")]


def make(**settings):
    return Telemetry(Settings(**{"metrics_mode": "prometheus", "model_metrics_auto_detect": True, **settings}))


def scrape(telemetry, names=(), models=()):
    """Gives {(name, label values without the host's name, in the order of the labels' names): value}."""
    telemetry.settle()
    page = telemetry.exposition(names, models).decode()
    declared = re.findall(r"(?m)^# TYPE (\S+)", page)
    assert len(declared) == len(set(declared))
    samples = {}
    # The parser would add _total to a counter's name.
    for family in text_string_to_metric_families(page.replace(" counter\n", " gauge\n")):
        for sample in family.samples:
            key = (sample.name, *(v for k, v in sorted(sample.labels.items()) if k.lower() != "hostname"))
            assert key not in samples
            samples[key] = sample.value
    return samples


def sample(name, type="gauge", value=1.0, dimensions=()):
    return (name, type, "count", value, list(dimensions), "")


def incident():
    return Incident("1", Kind.CRASH, "m", "1.0", Phase.REQUEST, "", "", Outlook.UNKNOWN, None, Evidence(), "", 0, 0)


def status():
    spec = ModelSpec("m", "1.0", "h.py", "python", Path(), None, {}, Registration("m.mar"), "python")
    worker = WorkerStatus("9000", "W-9000-m_1.0", WorkerState.READY, os.getpid(), 0, None, 0)
    return ModelStatus(spec, Tuning(), ModelState.READY, True, False, [worker], 7, {"crash": 2}, {}, [])


@pytest.mark.parametrize("mode", ["log", "prometheus"])
def test_stokers_series_appear_in_both_modes_and_torchserves_in_one(mode):
    telemetry = make(metrics_mode=mode)
    telemetry.call_ended("m", None, 0.001, 0.2, "1.0", "")
    telemetry.call_ended("m", "1.0", 0.002, 500, "1.0", "timed_out")
    telemetry.batch_served("m", ["a", "b", "c"], 0.1, 0.2)
    telemetry.incident_seen(incident())
    telemetry.incident_seen(incident())
    found = scrape(telemetry, models=[status()])
    expected = {
        ("stoker_request_duration_seconds_bucket", "0.1", "m"): 0,
        ("stoker_request_duration_seconds_bucket", "120.0", "m"): 1,
        ("stoker_request_duration_seconds_bucket", "+Inf", "m"): 2,
        ("stoker_request_duration_seconds_sum", "m"): 500.2,
        ("stoker_queue_duration_seconds_bucket", "0.001", "m"): 1,
        ("stoker_version_request_duration_seconds_bucket", "120.0", "m", "1.0"): 1,
        ("stoker_version_request_duration_seconds_count", "m", "1.0"): 2,
        ("stoker_version_failures_total", "m", "timed_out", "1.0"): 1,
        ("stoker_batch_size_bucket", "2.0", "m"): 0,
        ("stoker_batch_size_bucket", "4.0", "m"): 1,
        ("stoker_batch_size_sum", "m"): 3,
        ("stoker_incidents_total", "crash", "m"): 2,
        ("stoker_worker_replacements_total", "m", "crash", "1.0"): 2,
        ("stoker_workers", "m", "ready", "1.0"): 1,
        ("stoker_workers", "m", "loading", "1.0"): 0,
        ("stoker_model_ready", "m", "1.0"): 1,
        ("stoker_queue_depth", "m", "1.0"): 7,
    }
    assert {key: found.get(key) for key in expected} == expected
    assert found["stoker_worker_private_memory_bytes", "m", "1.0", "0"] > 0
    assert found.get(("ts_inference_requests_total", "m", "default")) == (1 if mode == "prometheus" else None)


def test_counters_keep_their_names_and_a_filter_picks_whole_histograms():
    telemetry = make()
    for code in (200, 304, 404, 503):
        telemetry.request_served(None, "GET", b"/", "1.1", code, 0)
    telemetry.batch_served("m", ["a"], 0.1, 0.2)
    assert b"# TYPE Requests2XX counter\n" in telemetry.exposition((), ())
    assert scrape(telemetry, {"Requests2XX", "Requests5XX"}) == {("Requests2XX", "Host"): 2, ("Requests5XX", "Host"): 1}
    assert len({name for name, *_ in scrape(telemetry, {"stoker_batch_size"})}) == 3


def test_the_series_of_a_removed_model_go_away():
    telemetry = make()
    before = scrape(telemetry)
    telemetry.worker_loaded("W-9000-m_1.0", 2)
    telemetry.call_ended("m", None, 0, 0, "1.0", "")
    telemetry.batch_served("m", ["a"], 0, 0)
    telemetry.incident_seen(incident())
    telemetry.handler_measured("m", [sample("Mine")])
    assert scrape(telemetry, models=[status()])["WorkerLoadTime", "Host", "W-9000-m_1.0"] == 2000
    telemetry.model_removed("m")
    assert scrape(telemetry).keys() - before.keys() == {("QueueTime", "Host"), ("WorkerThreadTime", "Host")}


def test_models_that_feed_one_series_are_added_up():
    telemetry = make()
    for model in "ab":
        telemetry.handler_measured(model, [sample("Calls", "counter", 2.0), sample("Spread", "histogram", 0.25)])
    found = scrape(telemetry)
    assert (found["Calls",], found["Spread_bucket", "0.25"], found["Spread_sum",]) == (4, 2, 0.5)


def test_a_dimension_that_is_unique_to_each_request_is_capped_with_one_warning(caplog):
    telemetry = make()
    for number in range(3000):
        telemetry.handler_measured("m", [sample("Seen", dimensions=[("Id", str(number))])])
    assert len(scrape(telemetry, {"Seen"})) == handler_series.MOST_SERIES_OF_A_MODELS_METRIC
    assert len(caplog.records) == 1


def test_a_name_that_is_unique_to_each_request_is_capped():
    telemetry = make()
    telemetry.handler_measured("m", [sample(f"Seen{number}") for number in range(3000)])
    assert sum(name.startswith("Seen") for name, *_ in scrape(telemetry)) == handler_series.MOST_METRICS


def test_odd_names_and_values_are_made_safe(caplog):
    telemetry = make()
    odd = sample("9 lives", dimensions=[("__name__", 'a"} 1\nRequests5XX{b="\\')])
    telemetry.handler_measured("m", [odd, odd])
    found = scrape(telemetry)
    assert [key for key in found if key[0] == "_9_lives"] == [("_9_lives", 'a"} 1\\nRequests5XX{b="\\')]
    assert len(caplog.records) == 1 and "_9_lives" in caplog.text


@pytest.mark.parametrize(
    "clash",
    [
        sample("Requests5XX", "counter"),
        sample("stoker_model_ready"),
        sample("Spread_count"),
        sample("Spread"),
        sample("Spread", "histogram", dimensions=[("New", "x")]),
        sample("Other", "histogram", dimensions=[("le", "1")]),
        sample("Other", dimensions=[("a b", "1"), ("a.b", "2")]),
        sample("Other", dimensions=[("Input", "x" * 1000)]),
        sample("HandlerTime", dimensions=MODEL[:1]),
    ],
)
def test_a_sample_that_would_corrupt_the_page_is_dropped_with_one_warning(clash, caplog):
    telemetry = make()
    telemetry.handler_measured("m", [sample("Spread", "histogram")])
    before = scrape(telemetry)
    telemetry.handler_measured("m", [clash, clash])
    assert scrape(telemetry) == before
    assert [record.levelno for record in caplog.records] == [logging.WARNING]


def test_metrics_yaml_replaces_the_list(tmp_path, caplog):
    (tmp_path / "metrics.yaml").write_text("""
ts_metrics: {counter: [{name: Requests4XX, unit: Count, dimensions: [Tier, Hostname]}]}
model_metrics: {gauge: [{name: Mine, unit: ms, dimensions: [Level, ModelName]}]}
""")
    telemetry = make(metrics_config=tmp_path / "metrics.yaml", model_metrics_auto_detect=False)
    telemetry.batch_served("m", ["a"], 0.1, 0.2)
    telemetry.handler_measured("m", [sample("Mine", dimensions=MODEL), sample("Unlisted")])
    assert telemetry.declared_metrics == [("Mine", "gauge", "ms", ["Level", "ModelName"])]
    kept = {key for key in scrape(telemetry) if not key[0].startswith("stoker_")}
    assert kept == {("Requests4XX", "Host"), ("Mine", "Model", "m")}
    assert b'Tier="Host"' in telemetry.exposition((), ())
    assert "model_metrics_auto_detect=true" in caplog.text


def sampled(telemetry, name):
    telemetry.start()
    try:
        wait_for(lambda: scrape(telemetry, {name}), name)
        return scrape(telemetry)
    finally:
        telemetry.close()


def test_the_host_and_its_gpus_are_sampled(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "gpu_usage", lambda: [GpuUsage(1, 80, 25, 4 << 30, 16 << 30)])
    found = sampled(make(log_location=tmp_path, metrics_location=tmp_path), "MemoryUsed")
    assert 0 < found["MemoryUtilization", "Host"] <= 100
    assert (found["GPUUtilization", "1", "Host"], found["GPUMemoryUsed", "1", "Host"]) == (80, 4096)


def test_system_metrics_cmd_takes_the_samples_instead(tmp_path):
    (tmp_path / "probe.py").write_text(
        "import sys; input(); print(f'CPUUtilization.Percent:{sys.argv[1]}|#Level:Host|#hostname:h,1')\n"
        "print('Unlisted.Count:1|#Level:Host')"
    )
    telemetry = make(log_location=tmp_path, metrics_location=tmp_path, system_metrics_cmd=f"{tmp_path}/probe.py 12.5")
    found = sampled(telemetry, "CPUUtilization")
    assert found["CPUUtilization", "Host"] == 12.5
    assert not {("MemoryUsed", "Host"), ("Unlisted", "Host")} & found.keys()


def test_labels_are_in_the_declared_order():
    telemetry = make()
    telemetry.handler_measured("m", [sample("x", dimensions=MODEL), sample("x", value=2.0, dimensions=MODEL[::-1])])
    page = telemetry.exposition((), ()).decode()
    assert 'Requests2XX{Level="Host",Hostname=' in page
    assert re.findall(r'(?m)^x{ModelName="m",Level="Model",Hostname=".*"} (.*)', page) == ["2.0"]
