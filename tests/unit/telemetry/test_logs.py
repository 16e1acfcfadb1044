import errno
import gzip
import json
import logging
import os
import pty
import re
import select
import threading
import time
from contextlib import contextmanager

import pytest
from harness import wait_for

from stoker.config.settings import Profile, Settings
from stoker.telemetry import hub, rolling, scrub
from stoker.telemetry.hub import Telemetry
from stoker.telemetry.legacy_format import java_double
from stoker.telemetry.rolling import RollingFile

TIME = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d,\d{3}"
CLIENT = ("127.0.0.1", 5000)
MODEL = [("ModelName", "m"), ("Level", "Model")]
WORKER = "W-9000-m_1.0"
STYLES = [{}, {"profile": Profile.MMS}, {"profile": Profile.STOKER}, {"log_format": "json"}]
log = logging.getLogger("stoker.test")


@pytest.fixture
def running(tmp_path, monkeypatch):
    """Everything has been written by the end of the block. The console is the file `console` unless one is given."""
    monkeypatch.setattr(hub, "CLOSE_SECONDS", 120)

    @contextmanager
    def run(console=None, **settings):
        settings = {"disable_system_metrics": True, "log_location": tmp_path, "metrics_location": tmp_path, **settings}
        with open(tmp_path / "console", "ab") as file:
            telemetry = Telemetry(Settings(**settings), console or file.fileno())
            telemetry.start()
            try:
                yield telemetry
            finally:
                telemetry.close()

    return run


def predict(telemetry):
    telemetry.batch_served("m", ["a", "b"], 0.25, 0.5)
    telemetry.call_ended("m", None, 0.125, 0.75, "1.0", "")
    telemetry.request_served(CLIENT, "POST", b"/predictions/m?sig=abc", "1.1", 200, 0.75, "2.0")


def lines(path):
    """Without what differs between runs."""
    text = re.sub(rf"(?m)^({TIME}|\d\d:\d\d:\d\d) ", "", path.read_text())
    return re.sub(r"hostname:[^,]+(.*),timestamp:\d{10}", r"hostname:H\1", text).splitlines()


def test_a_prediction_gives_torchserves_lines(running, tmp_path):
    with running() as telemetry:
        predict(telemetry)
        telemetry.worker_loaded(WORKER, 4.032)
        telemetry.rpc_served("ipv4:127.0.0.1:6000", "/a.Service/Ping", 13, 0.007)
    assert lines(tmp_path / "access_log.log") == [
        '- /127.0.0.1:5000 "POST /predictions/m?*** HTTP/1.1" 200 750',
        '- /127.0.0.1:6000 "gRPC a.Service/Ping HTTP/2.0" 13 7',
    ]
    assert lines(tmp_path / "model_metrics.log") == [
        "- PredictionTime.ms:250.00|#ModelName:m,Level:Model|#hostname:H,requestID:a,b"
    ]
    assert lines(tmp_path / "ts_metrics.log") == [
        "- WorkerThreadTime.Milliseconds:250.0|#Level:Host|#hostname:H",
        "- ts_inference_requests_total.Count:1.0|#model_name:m,model_version:default|#hostname:H",
        "- ts_inference_latency_microseconds.Microseconds:750000.0|#model_name:m,model_version:default|#hostname:H",
        "- ts_queue_latency_microseconds.Microseconds:125000.0|#model_name:m,model_version:default|#hostname:H",
        "- QueueTime.Milliseconds:125.0|#Level:Host|#hostname:H",
        "- Requests2XX.Count:1.0|#Level:Host|#hostname:H",
        f"- WorkerLoadTime.Milliseconds:4032.0|#WorkerName:{WORKER},Level:Host|#hostname:H",
    ]
    everything = (tmp_path / "ts_log.log").read_text()
    assert len(re.findall(rf"(?m)^{TIME} \[INFO \] \S+ (ACCESS_LOG|TS_METRICS|MODEL_METRICS) - \S", everything)) == 10
    assert (tmp_path / "console").read_text() == everything


def test_mms_has_its_own_files_and_logs_every_handler_metric(running, tmp_path):
    with running(profile=Profile.MMS) as telemetry:
        telemetry.handler_measured("m", [("Calls", "counter", "count", 2.0, MODEL, "a")])
        predict(telemetry)
        telemetry.worker_loaded("W-9000-m", 0.235)
        telemetry.worker_printed("W-9000-m", "stderr", ["oh"])
    assert lines(tmp_path / "model_metrics.log") == [
        "- Calls.Count:2|#ModelName:m,Level:Model|#hostname:H,requestID:a",
        "- PredictionTime.Milliseconds:250.00|#ModelName:m,Level:Model|#hostname:H,requestID:a,b",
    ]
    assert lines(tmp_path / "mms_metrics.log") == [
        "- Requests2XX.Count:1|#Level:Host|#hostname:H",
        "- W-9000-m.ms:235|#Level:Host|#hostname:H",
    ]
    assert "[WARN ] W-9000-m-stderr com.amazonaws.ml.mms.wlm.WorkerLifeCycle - oh" in lines(tmp_path / "mms_log.log")
    assert lines(tmp_path / "model_log.log") == []


def test_stoker_writes_short_lines_in_order_and_no_files(running, tmp_path):
    with running(profile=Profile.STOKER, metrics_mode="prometheus") as telemetry:
        log.debug("unseen")
        log.error("m failed.\nHere is why.")
        telemetry.say("Ready.")
        telemetry.set_status_line("Loading")
        telemetry.worker_printed(WORKER, "stdout", ["hello"])
        predict(telemetry)
    assert [path.name for path in tmp_path.iterdir()] == ["console"]
    assert lines(tmp_path / "console") == [
        "error: m failed.",
        "         Here is why.",
        "Ready.",
        f"{WORKER} | hello",
        "POST /predictions/m?*** 200 750.0 ms (version 2.0)",
    ]


def test_access_log_false_keeps_the_status_counts(running, tmp_path):
    with running(access_log=False) as telemetry:
        predict(telemetry)
    console = (tmp_path / "console").read_text()
    assert "Requests2XX" in console and "POST" not in console


def test_json_is_one_object_a_line_and_leaves_the_files_alone(running, tmp_path):
    with running(log_format="json") as telemetry:
        log.warning("two\nlines")
        telemetry.worker_printed(WORKER, "stderr", ["oh"])
        telemetry.handler_measured("m", [("HandlerTime", "gauge", "ms", 1.5, MODEL, "a")])
        predict(telemetry)
    server, output, metric, access = map(json.loads, (tmp_path / "console").read_text().splitlines())
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z", server.pop("time"))
    assert server == {"level": "warning", "logger": "server", "message": "two\nlines"}
    assert (output["worker"], output["stream"], output["message"]) == (WORKER, "stderr", "oh")
    assert (metric["name"], metric["value"], metric["dimensions"]) == ("HandlerTime", 1.5, dict(MODEL))
    assert access["model_version"] == "2.0"
    assert (access["target"], access["status"], access["duration_ms"]) == ("/predictions/m?***", 200, 750)
    assert lines(tmp_path / "model_log.log") == [f"[WARN ] {WORKER}-stderr MODEL_LOG - oh"]


@pytest.mark.parametrize("style", STYLES)
def test_no_text_forges_a_line_or_a_terminal_code(running, tmp_path, style):
    odd = "x\nFORGED\rFORGED\x85FORGED\u2028FORGED\x1b]0;t\x07\x9b2J\x00\udc80"
    with running(model_metrics_auto_detect=True, **style) as telemetry:
        telemetry.request_served((odd, 1), "GET", odd.encode(errors="replace"), "1.1", 404, 0)
        telemetry.rpc_served(odd, odd, 0, 0)
        telemetry.worker_printed(WORKER, "stdout", [odd])
        telemetry.handler_measured("m", [(odd, "gauge", odd, 1.0, [(odd, odd)], odd)])
        telemetry.batch_served("m", [odd], 0, 0)
        telemetry.call_ended("m", odd, 0, 0, "1.0", "")
        log.error("%s", odd)
    assert "could not be formatted" not in (tmp_path / "console").read_text()
    assert (tmp_path / "console").read_text().count("FORGED") >= 20
    for path in tmp_path.iterdir():
        for line in path.read_bytes().decode().split("\n"):
            assert line.isprintable() and not line.startswith("FORGED")


def test_a_dimension_cannot_add_fields_to_a_metric_line(running, tmp_path):
    with running(model_metrics_auto_detect=True) as telemetry:
        telemetry.handler_measured("m", [("A:9", "gauge", "s", 1.0, [("Kind", "x,Level:Host|#y")], "a|#b")])
    assert lines(tmp_path / "model_metrics.log") == [
        "- A_9.Seconds:1.0|#Kind:x_Level:Host_#y|#hostname:H,requestID:a_#b"
    ]


@pytest.mark.parametrize(
    ("target", "shown"),
    [
        ("/models?url=m.mar&next_page_token=2", "/models?url=m.mar&next_page_token=2"),
        ("/models?url=https://me:pw@h/m.mar&limit=1", "/models?url=https://***@h/m.mar&limit=1"),
        ("/models?url=https%3A%2F%2Fme%3Ap%2Fw%40h%2Fm.mar%3Fsig%3Dabc", "/models?url=https://***@h/m.mar?***"),
        ("/models?url=https://me:p?w@h/m.mar", "/models?url=https://***?***"),
        ("/models?url=https://h/m?a=1&X-Amz-Signature=abc", "/models?url=https://h/m?***&***"),
        ("/invocations?model_name=m&code=abc&abc", "/invocations?model_name=m&***&***"),
        ("/predictions/m?top=5&pin=1234", "/predictions/m?top=5&***"),
        ("http://me:pw@h/ping", "http://***@h/ping"),
        ('/a" 200 1', "/a%22%20200%201"),
    ],
)
def test_a_target_is_logged_without_secrets(target, shown):
    assert scrub.request_target(target.encode()) == shown


@pytest.mark.parametrize(
    ("value", "text"),
    [(2, "2.0"), (0.0, "0.0"), (1e-5, "1.0E-5"), (12345678912.5, "1.23456789125E10"), (-1e7, "-1.0E7")],
)
def test_numbers_are_written_as_java_writes_them(value, text):
    assert java_double(value) == text


def test_libraries_warnings_are_logged_until_close(running, tmp_path):
    with running():
        logging.getLogger("opentelemetry.sdk").info("chatter")
        logging.getLogger("opentelemetry.sdk").warning("from opentelemetry")
        logging.getLogger("asyncio").error("from asyncio")
    assert [line.partition(" - ")[2] for line in lines(tmp_path / "console")] == ["from opentelemetry", "from asyncio"]
    assert logging.getLogger("stoker").propagate and not logging.getLogger("stoker").handlers


def test_a_malformed_event_costs_only_its_own_line(running, tmp_path):
    with running() as telemetry:
        telemetry.worker_printed(WORKER, "stdout", [b"bytes"])
        telemetry.worker_printed(WORKER, "stdout", ["text"])
    assert lines(tmp_path / "model_log.log") == [f"[INFO ] {WORKER}-stdout MODEL_LOG - text"]
    assert "could not be formatted" in (tmp_path / "ts_log.log").read_text()


def test_a_blocked_stdout_stops_neither_the_files_nor_the_servers_messages(running, tmp_path):
    reader, writer = os.pipe()
    received = []
    with open(reader, "rb") as pipe:
        listener = threading.Thread(target=lambda: received.append(pipe.read().decode()))
        with running(console=writer) as telemetry:
            for number in range(4):
                telemetry.worker_printed(WORKER, "stdout", ["x" * 1000] * 3000 + [f"end {number}"])
                wait_for(lambda n=number: f"end {n}" in (tmp_path / "model_log.log").read_text(), "the file")
            log.error("an incident")
            wait_for(lambda: "an incident" in (tmp_path / "ts_log.log").read_text(), "the file")
            listener.start()
        os.close(writer)
        listener.join()
    (console,) = received
    dropped = sum(map(int, re.findall(r"Dropped (\d+) lines meant for standard output", console)))
    assert "an incident" in console
    assert dropped > 0 and dropped + console.count("MODEL_LOG") == 4 * 3001


def test_close_returns_though_nobody_reads_stdout(running, tmp_path, monkeypatch):
    monkeypatch.setattr(hub, "CLOSE_SECONDS", 0.2)
    before = set(threading.enumerate())
    reader, writer = os.pipe()
    with running(console=writer) as telemetry:
        telemetry.worker_printed(WORKER, "stdout", ["x" * 1000] * 1000)
        wait_for(lambda: select.select([reader], [], [], 0)[0], "the write that cannot end")
    assert "stoker-console" in {thread.name for thread in set(threading.enumerate()) - before}
    os.close(reader)
    wait_for(lambda: set(threading.enumerate()) <= before, "the broken pipe to end the thread")
    os.close(writer)


def test_a_flood_of_output_is_dropped_before_anything_else(tmp_path):
    with open(tmp_path / "console", "wb") as console:
        telemetry = Telemetry(Settings(profile=Profile.STOKER, disable_system_metrics=True), console.fileno())
        for _ in range(100):  # before the writer starts, as if it had fallen behind
            telemetry.worker_printed(WORKER, "stdout", ["x" * 1000] * 100)
        predict(telemetry)
        telemetry.start()
        log.error("an incident")
        telemetry.close()
    text = (tmp_path / "console").read_text()
    assert "POST" in text and "an incident" in text
    assert sum(map(int, re.findall(r"Dropped (\d+) lines", text))) + text.count(WORKER) == 10000 > text.count(WORKER)


def test_a_full_disk_is_reported_and_the_other_logs_go_on(running, tmp_path):
    (tmp_path / "access_log.log").symlink_to("/dev/full")
    with running() as telemetry:
        predict(telemetry)
    console = (tmp_path / "console").read_text()
    assert f"Dropped 1 line meant for {tmp_path}/access_log.log: {os.strerror(errno.ENOSPC)}." in console
    assert "POST" in (tmp_path / "ts_log.log").read_text()


def test_a_log_folder_that_cannot_be_made_is_tried_again(tmp_path):
    (tmp_path / "logs").write_text("a file in the way")
    file = RollingFile(tmp_path / "logs/a.log", 1000)
    file.open()
    file.write(b"lost\n")
    (tmp_path / "logs").unlink()
    file.write(b"kept\n")
    file.close()
    assert (file.lost, (tmp_path / "logs/a.log").read_text()) == (1, "kept\n")


def test_the_status_line_stays_below_the_log_and_is_erased(running, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = pty.openpty()
    seen = bytearray()

    def shows(ending):
        if select.select([screen], [], [], 0)[0]:
            seen.extend(os.read(screen, 4096))
        return seen.endswith(ending)

    with running(console=terminal, profile=Profile.STOKER) as telemetry:
        telemetry.set_status_line("Loading")
        wait_for(lambda: shows(b"Loading"), "the status")
        telemetry.say("Note")
        wait_for(lambda: shows(b"Loading\r\x1b[KNote\r\nLoading"), "the status to move down")
    wait_for(lambda: shows(b"Loading\r\x1b[K"), "the status to go")
    os.close(screen)
    os.close(terminal)


def archives(folder):
    wait_for(lambda: not any(t.name == "stoker-log-archiver" for t in threading.enumerate()), "compression")
    return {path.name: gzip.decompress(path.read_bytes()) for path in folder.glob("a.*.gz")}


def test_yesterdays_file_is_rolled_over_under_its_own_date(tmp_path):
    (tmp_path / "a.log").write_text("old\n")
    then = time.mktime((2024, 1, 31, 12, 0, 0, 0, 0, -1))
    os.utime(tmp_path / "a.log", (then, then))
    file = RollingFile(tmp_path / "a.log", 1000)
    file.write(b"new\n")
    file.close()
    assert archives(tmp_path) == {"a.31-Jan.log.gz": b"old\n"}
    assert (tmp_path / "a.log").read_text() == "new\n"


def test_a_file_rolls_at_its_size_and_only_the_newest_copies_stay(tmp_path, monkeypatch):
    monkeypatch.setattr(rolling, "ARCHIVES_KEPT", 3)
    (tmp_path / "a.notes.log").write_text("not ours")
    file = RollingFile(tmp_path / "a.log", 10)
    for number in range(13):
        file.write(b"line %02d\n" % number)
    file.close()
    assert sorted(archives(tmp_path).values()) == [b"line 09\n", b"line 10\n", b"line 11\n"]
    assert len(list(tmp_path.iterdir())) == 5


def test_of_copies_with_the_same_time_the_last_numbers_stay(tmp_path, monkeypatch):
    monkeypatch.setattr(rolling, "ARCHIVES_KEPT", 3)
    then = time.mktime((2024, 1, 31, 12, 0, 0, 0, 0, -1))
    for name in ("a.log", *(f"a.31-Jan.{number}.log.stoker-rolled" for number in (11, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10))):
        (tmp_path / name).write_text("old\n")
        os.utime(tmp_path / name, (then, then))
    file = RollingFile(tmp_path / "a.log", 1000)
    file.write(b"new\n")
    file.close()
    assert archives(tmp_path).keys() == {f"a.31-Jan.{number}.log.gz" for number in (10, 11, 12)}


def test_copies_that_another_program_rotated_are_left_as_they_are(tmp_path, monkeypatch):
    monkeypatch.setattr(rolling, "ARCHIVES_KEPT", 1)
    theirs = {f"a.{day:02}-Jan.log.gz": gzip.compress(b"theirs\n") for day in range(1, 32)} | {"a.01-Feb.log": b"plain"}
    for name, content in theirs.items():
        (tmp_path / name).write_bytes(content)
        os.utime(tmp_path / name, (0, 0))
    file = RollingFile(tmp_path / "a.log", 10)
    for number in range(4):
        file.write(b"line %02d\n" % number)
    file.close()
    assert [text for name, text in archives(tmp_path).items() if name not in theirs] == [b"line 02\n"]
    assert {name: (tmp_path / name).read_bytes() for name in theirs} == theirs


def test_a_file_that_was_moved_away_is_made_again(tmp_path):
    file = RollingFile(tmp_path / "a.log", 10000)
    file.write(b"first\n")
    (tmp_path / "a.log").rename(tmp_path / "moved")
    wait_for(lambda: file.write(b"next\n") or (tmp_path / "a.log").exists(), "a new file")
    file.close()
    assert (tmp_path / "a.log").read_text() == "next\n"


def test_a_log4j_file_chooses_levels_and_destinations(running, tmp_path):
    (tmp_path / "log4j2.xml").write_text("""<Configuration><Appenders><Console name="out"/>
        <RollingFile name="hits" fileName="${env:LOG_LOCATION:-logs}/hits.log">
        <PatternLayout pattern="%d{ISO8601} - %m%n"/></RollingFile></Appenders><Loggers>
        <Logger name="ACCESS_LOG" level="info" additivity="false"><AppenderRef ref="hits"/></Logger>
        <Logger name="org.pytorch.serve" level="debug"/>
        <Root level="warn"><AppenderRef ref="out"/></Root></Loggers></Configuration>""")
    with running(log_config=tmp_path / "log4j2.xml") as telemetry:
        predict(telemetry)
        telemetry.worker_printed(WORKER, "stdout", ["quiet"])
        telemetry.worker_printed(WORKER, "stderr", ["loud"])
        log.debug("detail")
    assert [line.partition(" - ")[2] for line in lines(tmp_path / "console")] == ["loud", "detail"]
    assert [path.name for path in tmp_path.glob("*.log")] == ["hits.log"]
    assert lines(tmp_path / "hits.log") == ['- /127.0.0.1:5000 "POST /predictions/m?*** HTTP/1.1" 200 750']


def test_an_old_log4j_properties_file_is_ignored_with_a_warning(running, tmp_path):
    with running(log_config=tmp_path / "log4j.properties"):
        pass
    assert "log4j.properties is ignored" in (tmp_path / "ts_log.log").read_text()


def named_in_vmargs(tmp_path, layout, url="file://{}"):
    (path := tmp_path / "log4j2.xml").write_text(
        f"""<Configuration><Appenders><Console name="out">{layout}</Console>
        <File name="file" fileName="${{sys:folder}}/all.log">{layout}</File></Appenders><Loggers>
        <Logger name="MODEL_LOG" level="off"/>
        <Root level="info"><AppenderRef ref="out"/><AppenderRef ref="file"/></Root></Loggers></Configuration>"""
    )
    return {"vmargs": f"-Xmx4g -Dfolder={tmp_path} -Dlog4j.configurationFile={url.format(path)}"}


@pytest.mark.parametrize("url", ["file://{}", "file:{}", "{}"])
def test_a_log_configuration_in_vmargs_is_honoured_and_its_layout_reported(running, tmp_path, url):
    with running(saved=named_in_vmargs(tmp_path, '<PatternLayout pattern="%p|%m%n"/>', url)) as telemetry:
        telemetry.worker_printed(WORKER, "stdout", ["a patient's name"])
        predict(telemetry)
    for name in ("console", "all.log"):
        text = (tmp_path / name).read_text()
        assert "POST /predictions/m" in text and "patient" not in text
        assert 'the layout of "out" is not applied' in text


@pytest.mark.parametrize("layout", ["<JsonLayout/>", """<PatternLayout pattern='{"m":"%enc{%m}{JSON}"}%n'/>"""])
def test_a_json_layout_gives_json_lines(running, tmp_path, layout):
    with running(saved=named_in_vmargs(tmp_path, layout)) as telemetry:
        predict(telemetry)
        log.error('one "line" - x\nand another')
    for name in ("console", "all.log"):
        records = [json.loads(line) for line in (tmp_path / name).read_text().splitlines()]
        assert {"ACCESS_LOG", "TS_METRICS", "MODEL_METRICS"} < {record["loggerName"] for record in records}
        assert (records[-1]["level"], records[-1]["message"]) == ("ERROR", 'one "line" - x\n    and another')


def test_legacy_mode_has_the_request_counters_on_the_page_and_logs_the_rest(running, tmp_path):
    with running(metrics_mode="legacy") as telemetry:
        predict(telemetry)
        telemetry.settle()
        page = telemetry.exposition((), ()).decode()
    assert re.findall(r"(?m)^(?!#|stoker_)(\w+)", page) == [
        "ts_inference_requests_total",
        "ts_inference_latency_microseconds",
        "ts_queue_latency_microseconds",
    ]
    logged = {line[2:].partition(".")[0] for line in lines(tmp_path / "ts_metrics.log")}
    assert logged == {"Requests2XX", "QueueTime", "WorkerThreadTime"}
