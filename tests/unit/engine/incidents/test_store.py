"""From an exception to an incident in the log and the journal."""

import base64
import json
import logging
import os
import re
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
from harness import wait_for

import stoker
from stoker.domain.incident import Evidence, Fault, Kind, MemoryFigures, Outlook, Phase
from stoker.engine.incidents.store import MAX_PER_MODEL, IncidentStore
from stoker.engine.observer import Observer
from stoker.policy.diagnosis import diagnose, observed
from stoker.policy.diagnosis.matcher import RULES
from stoker.policy.incident_text import as_json, from_json, render
from stoker.policy.stack_dump import parse_stack, parse_threads
from stoker.store.journal import MAX_INCIDENTS, Journal, read_journal
from stoker.wire.reports import Holder, Raised, StackFrame
from stoker.worker.diagnostics.evidence import capture, reported, unserialisable

HERE = os.path.dirname(__file__)
MB = 1 << 20
STICKY = "CUDA error: device-side assert triggered"


def throw(error, cause=None):
    raise error from cause


def fault_of(function, *args, phase=Phase.REQUEST, model="m"):
    try:
        function(*args)
    except BaseException as error:
        trouble = capture(error, HERE)
    kind = Kind.HANDLER_ERROR if phase is Phase.REQUEST else Kind.LOAD_ERROR
    return Fault(kind, model, "1.0", phase, Evidence(trouble.chain, facts=trouble.facts), HERE)


def seen(kind, phase=Phase.REQUEST, **evidence):
    return Fault(kind, "m", "1.0", phase, Evidence(**evidence), "/models/m")


def an_incident():
    return IncidentStore(None, Observer(), time.monotonic).record(fault_of(int, "x"))


def test_an_unknown_error_gets_its_evidence_and_no_guess():
    found = diagnose(fault_of(throw, ValueError("7 entries too few")))
    assert found.cause.startswith("ValueError: 7 entries too few (test_store.py line ")
    assert (found.advice, found.rule, found.outlook) == ("", None, Outlook.UNKNOWN)


@pytest.mark.parametrize("error", [EOFError(), OSError(22, "Invalid argument"), RuntimeError("CUDA is fine")])
def test_a_known_text_outside_its_setting_is_not_recognised(error):
    assert diagnose(fault_of(throw, error, phase=Phase.INITIALIZE)).rule is None


def test_a_sticky_cuda_error_poisons_the_worker_however_it_is_wrapped():
    wrapped = fault_of(throw, MemoryError("wrapper"), RuntimeError(STICKY))
    text = (
        f'oops\nTraceback (most recent call last):\n  File "/m/a.py", line 3, in f\n    g()\nRuntimeError: {STICKY}\n'
    )
    returned = seen(Kind.HANDLER_ERROR, exceptions=reported(text).chain)
    assert returned.evidence.exceptions[0].frames == [StackFrame("/m/a.py", 3, "f", "g()")]
    assert {(d.kind, d.outlook) for d in map(diagnose, (wrapped, returned))} == {(Kind.GPU_ERROR, Outlook.POISONED)}


def test_an_input_that_merely_reads_like_a_cuda_error_does_not_cost_a_worker():
    assert diagnose(fault_of(float, STICKY)).outlook is not Outlook.POISONED


def test_the_manual_lists_every_rule():
    manual = (Path(HERE).parents[3] / "docs" / "troubleshooting.md").read_text()
    rules = {rule.name for rule in (*RULES, *(rule for rules in observed.RULES.values() for rule in rules))}
    # Where the engine knows the cause already, it names the rule in a diagnosis of its own.
    source = "".join(path.read_text() for path in Path(stoker.__file__).parent.rglob("*.py"))
    named = set(re.findall(r'Outlook\.\w+, "(\w+)"\)', source))
    assert "stopped_for_memory" in named
    assert [name for name in rules | named if f"`{name}`" not in manual] == []


def test_the_report_of_a_missing_module_says_nothing_of_pickles():
    fault = fault_of(__import__, "no_such_module", phase=Phase.IMPORT)
    text = render(IncidentStore(None, Observer(), time.monotonic).record(fault))
    assert "no_such_module is not installed" in text
    assert "pickle" not in text


@pytest.mark.skipif(sys.version_info < (3, 11), reason="exception groups came with Python 3.11")
def test_the_members_of_an_exception_group_are_examined():
    group = ExceptionGroup("tasks", [KeyError(1), RuntimeError(STICKY)])  # noqa: F821
    assert diagnose(fault_of(throw, group)).outlook is Outlook.POISONED


def test_a_failed_fallback_is_not_permanent_because_of_the_error_before_it():
    def load():
        try:
            open("absent.bin").close()
        except OSError:
            throw(ConnectionError("store is down"))

    found = diagnose(fault_of(load, phase=Phase.INITIALIZE))
    assert found.outlook is Outlook.UNKNOWN and "store is down" in found.cause


def test_a_reply_that_is_no_traceback_leaves_no_text():
    assert reported("ValueError: somebody's input").chain == []


def test_awkward_exceptions_are_captured_within_bounds():
    class Mute(Exception):
        def __str__(self):
            raise SystemExit

    def recurse():
        recurse()

    circular = ValueError("\udc80\x1b[1m" + "x" * 10 * MB)
    circular.__cause__ = circular
    for fault in (fault_of(throw, Mute()), fault_of(recurse), fault_of(throw, circular, circular)):
        incident = IncidentStore(None, Observer(), time.monotonic).record(fault)
        assert len(json.dumps(as_json(incident), ensure_ascii=False).encode()) < 20_000
        assert "\x1b" not in render(incident)


def test_an_unserialisable_value_is_located():
    trouble = unserialisable(TypeError("no"), {"ok": [1, {}], "boxes": [{"score": 1}, {"score": b""}]})
    found = diagnose(
        seen(Kind.BAD_OUTPUT, exceptions=trouble.chain, facts={**trouble.facts, "reason": "unserialisable"})
    )
    assert "result['boxes'][1]['score'] is of type bytes" in found.cause


def test_sigkill_is_a_memory_kill_only_when_the_count_rose():
    memory = MemoryFigures(800 * MB, "cgroup", 790 * MB, {"W-1": 700 * MB, "W-2": 50 * MB})
    unexplained = diagnose(seen(Kind.CRASH, signal="SIGKILL", memory=memory))
    assert unexplained.kind is Kind.CRASH and "out of memory" not in unexplained.cause
    killed = diagnose(seen(Kind.CRASH, signal="SIGKILL", memory=replace(memory, oom_kill_count_rose=True)))
    assert (killed.kind, killed.rule) == (Kind.OUT_OF_MEMORY, "killed_for_memory")
    assert all(
        part in killed.cause for part in ("out of memory", "800 MB", "W-1 700 MB, W-2 50 MB", "served a request")
    )
    assert "fewer workers" in killed.advice


@pytest.mark.parametrize(
    "holder, rule, said",
    [
        (Holder("handler.frames", "list of 61 ndarrays", 3072 * MB), "leak", "frames: list of 61 ndarrays, 3.0 GB"),
        (Holder("handler.losses", "list of 61 Tensors", MB, True), "leak_of_autograd_graphs", "autograd"),
        (Holder("handler.names", "list of 61 strs", MB), "leak_outside_python", "outside Python"),
    ],
)
def test_a_leak_says_what_grew(holder, rule, said):
    memory = MemoryFigures(4096 * MB, "host", 3500 * MB, growth_per_request=50 * MB, holders=[holder])
    found = diagnose(seen(Kind.MEMORY_LEAK, memory=memory, facts={"grown_bytes": str(3100 * MB)}))
    assert found.rule == rule and said in found.cause and "50 MB per request" in found.cause


THREADS = """
import ctypes, faulthandler, resource, sys, threading
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
faulthandler.enable()
def café():
    {action}
def wait():
    thread = threading.Thread(target=café)
    thread.start()
    thread.join()
wait()
"""


def dump_of(action):
    return subprocess.run([sys.executable, "-c", THREADS.format(action=action)], capture_output=True, text=True).stderr


def test_a_crash_gives_the_crashing_thread_and_a_dump_the_main_one():
    assert [frame.function for frame in parse_stack(dump_of("ctypes.string_at(0)"))][-2:] == ["café", "string_at"]
    dump = dump_of("faulthandler.dump_traceback()")
    assert [frame.function for frame in parse_stack(dump + dump)][:2] == ["<module>", "wait"]
    main, other = parse_threads(dump + dump).values()
    assert main == parse_stack(dump) and other[-1].function == "café"
    assert parse_stack("") == []


def test_a_flood_of_errors_folds_into_one_block_and_one_file(tmp_path, caplog):
    journal = Journal(tmp_path)
    book = IncidentStore(journal, Observer(), time.monotonic)
    for number in range(3000):
        book.record(fault_of(throw, RuntimeError(f"bad input {number}")))
    sticky = book.record(fault_of(throw, RuntimeError(STICKY)))  # the same type, from the same line
    journal.close()

    assert sticky.outlook is Outlook.POISONED
    assert [incident.count for incident in book.recent()] == [1, 3000]
    assert [incident.count for incident in read_journal(tmp_path)] == [1, 3000]
    assert book.get(sticky.id) is sticky and book.recent("other") == []
    assert len([record for record in caplog.records if "Cause:" in record.getMessage()]) == 2


def test_a_noisy_model_neither_floods_the_log_nor_pushes_out_others(caplog):
    book = IncidentStore(None, Observer(), time.monotonic)
    quiet = book.record(fault_of(int, "x", model="quiet"))
    for number in range(1000):
        book.record(fault_of(throw, type(f"Error{number}", (Exception,), {})()))
    assert book.get(quiet.id) and len(book.recent("m")) == MAX_PER_MODEL
    assert len(caplog.records) < 100


def test_different_load_errors_from_one_line_stay_apart():
    book = IncidentStore(None, Observer(), time.monotonic)
    texts = ["no vocabulary at /tmp/a1/", "no vocabulary at /tmp/b2/", "no labels"]
    first, second, third = (book.record(fault_of(throw, ValueError(t), phase=Phase.INITIALIZE)) for t in texts)
    assert first is second and third.fingerprint != first.fingerprint


def test_the_block_shows_the_handler_first_and_hides_credentials():
    frames = [StackFrame("/models/m/handler.py", 4, "handle", "get()"), StackFrame("/lib/http.py", 9, "get")]
    error = Raised("OSError", "builtins", f"https://me:hunter2@host/ hf_{'a' * 30}\nERROR forged", frames)
    incident = IncidentStore(None, Observer(), time.monotonic).record(seen(Kind.HANDLER_ERROR, exceptions=[error]))
    text = render(incident)
    assert text.index("at handler.py line 4, in handle\n") < text.index("/lib/http.py")
    assert not any(part in text for part in ("hunter2", "hf_a", "/models/m", "\nERROR"))
    assert from_json(json.loads(json.dumps(as_json(incident)))) == incident


@pytest.mark.parametrize(
    "fail",
    [
        int,
        lambda text: {}[text],
        lambda text: open(text).close(),
        lambda text: __import__(text),
        lambda text: throw(
            ValueError(f"bad label {text.upper()} {base64.b64encode(text.encode())} {list(text.encode())}")
        ),
    ],
)
@pytest.mark.parametrize("in_this_batch", [True, False])
def test_the_journal_holds_nothing_of_a_request(tmp_path, fail, in_this_batch):
    secret = "swordfish"[::-1]
    fault = fault_of(fail, secret)
    fault = replace(fault, evidence=replace(fault.evidence, output=[f"got {secret}"]))
    journal = Journal(tmp_path)
    incident = IncidentStore(journal, Observer(), time.monotonic).record(fault, [secret.encode()] * in_this_batch)
    journal.close()

    assert secret in render(incident).lower()
    [written] = [path.read_text() for path in tmp_path.rglob("*.json")]
    assert secret not in written.lower()
    assert base64.b64encode(secret.encode()).decode() not in written and "104, 115" not in written
    [kept] = read_journal(tmp_path)
    assert kept.rule == incident.rule and fault.evidence.exceptions[0].type in kept.cause


def test_the_journal_keeps_the_handlers_own_words(tmp_path):
    def handle(channels):
        raise ValueError(f"photograph has {channels} planes")

    journal = Journal(tmp_path)
    IncidentStore(journal, Observer(), time.monotonic).record(fault_of(handle, 5), [b"a photograph"])
    journal.close()
    assert "ValueError: photograph has 5 planes" in read_journal(tmp_path)[0].cause


def test_a_journal_cut_at_any_byte_loses_only_that_incident(tmp_path):
    journal, kept, cut = Journal(tmp_path / "new"), an_incident(), an_incident()
    journal.append(kept)
    journal.append(cut)
    journal.close()
    [path] = tmp_path.rglob(f"{cut.id}*")
    assert [p.stat().st_mode & 0o077 for p in (path, path.parent, path.parent.parent)] == [0, 0, 0]
    whole = path.read_bytes()
    for content in [
        *(whole[:size] for size in range(len(whole))),
        whole.replace(b'"format": 1', b'"format": 2'),
        b"[]",
    ]:
        path.write_bytes(content)
        assert read_journal(tmp_path / "new") == [kept]


def test_servers_that_share_a_journal_keep_it_bounded_and_whole_when_killed(tmp_path):
    program = """
import itertools, json, os, pathlib, sys, time
from dataclasses import replace
from stoker.policy.incident_text import from_json
from stoker.store.journal import Journal
journal, incident = Journal(pathlib.Path(sys.argv[1])), from_json(json.loads(sys.argv[2]))
for number in itertools.count():
    journal.append(replace(incident, id=f"{os.getpid()}-{number}"))
    time.sleep(0.001)
"""
    command = [sys.executable, "-c", program, tmp_path, json.dumps(as_json(an_incident()))]
    writers = [subprocess.Popen(command) for _ in range(2)]
    try:
        wait_for(lambda: any(int(p.stem.split("-")[1]) > MAX_INCIDENTS for p in tmp_path.glob("*/*.json")), "writes")
    finally:
        for writer in writers:
            writer.kill()
    assert [writer.wait() for writer in writers] == [-signal.SIGKILL] * 2
    journal = Journal(tmp_path)
    journal.append(an_incident())
    journal.close()
    assert len(read_journal(tmp_path)) == len(list(tmp_path.glob("*/*.json"))) == MAX_INCIDENTS


def test_a_journal_that_cannot_be_written_costs_one_warning(tmp_path, caplog):
    (tmp_path / "file").touch()
    journal, first, second = Journal(tmp_path / "file" / "journal"), an_incident(), an_incident()
    journal.append(first)
    wait_for(lambda: "Cannot write the journal" in caplog.text, "the warning")
    journal.append(second)
    journal.close()
    assert [record.levelno for record in caplog.records].count(logging.WARNING) == 1
    assert read_journal(tmp_path / "file" / "journal") == []
