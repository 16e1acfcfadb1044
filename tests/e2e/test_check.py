"""`stoker check` on models."""

import json
import signal
import subprocess

import psutil
import pytest
from harness import tool, wait_for

from support.commands import Terminal, environment, run, write
from support.gpus import stand_in_variables

SHOUT = """
def handle(batch, context):
    return batch and [{"said": row["body"].upper()} for row in batch]
"""


@pytest.fixture
def check(tmp_path):
    """Gives the exit status, and the findings by name."""

    def check(source, *flags, config=None, **variables):
        write(tmp_path, a_txt="hello", b_txt="world")
        write(tmp_path / "model", handler_py=source, **({"model-config_yaml": json.dumps(config)} if config else {}))
        done = run(tmp_path, "check", "model", "--json", *flags, **variables)
        assert done.stderr == ""
        result = json.loads(done.stdout)
        assert result["passed"] == (done.returncode == 0)
        return done.returncode, {finding["check"]: finding for finding in result["reports"][0]["findings"]}

    return check


def test_a_sound_model_passes_with_no_port_open_and_leaves_nothing(tmp_path):
    source = """
    import os, psutil

    def handle(batch, context):
        ports = psutil.Process(int(os.environ["CHECKER"])).net_connections() if batch else []
        return batch and [{"said": row["body"].upper(), "ports": len(ports)} for row in batch]
    """
    write(tmp_path / "model", handler_py=source, sample_txt="hello")
    (tmp_path / "temp").mkdir()
    script = f"CHECKER=$$ exec {tool('stoker')} check model --input model/sample.txt --repeat 8"
    variables = environment(TEMP=str(tmp_path / "temp"))
    done = subprocess.run(["sh", "-c", script], cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    rows = [line.split()[1] for line in done.stdout.splitlines() if line.startswith(("  ok", "  skip"))]
    assert rows == ["load", "memory", "workers", "gpu", "answer", "latency", "leak", "batch", "preload"]
    assert '{"said": "HELLO", "ports": 0}' in done.stdout
    assert done.stdout.endswith("\nPassed.\n")
    assert "\x1b" not in done.stdout
    left = sorted(str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*"))
    assert left == ["model", "model/handler.py", "model/sample.txt", "temp"]


def test_the_figures_follow_the_model(check):
    source = "import time\nTABLE = b'x' * (100 << 20)\ntime.sleep(0.5)\n" + SHOUT
    flags = ("-i", "a.txt", "--set", "memory_limit=500MiB")
    status, found = check(source, *flags, config={"minWorkers": 8, "batchSise": 2})
    assert status == 0
    assert found["load"]["data"]["seconds"] > 0.5
    assert 100 << 20 < found["memory"]["data"]["further_worker_bytes"] < 150 << 20
    assert (found["workers"]["verdict"], found["workers"]["data"]["fit"]) in [("warn", 3), ("warn", 4)]
    assert found["answer"]["data"]["json"] == {"said": "HELLO"}
    assert found["preload"]["data"]["same_answers"] is True
    assert found["preload"]["data"]["saved_bytes"] > 90 << 20
    assert "Did you mean batchSize?" in found["settings"]["text"]


def test_a_store_is_checked_model_by_model_and_a_failed_load_is_explained(tmp_path):
    write(tmp_path, good_py=SHOUT, bad_py="import no_such_library\n")
    for name in ("good", "bad"):
        assert run(tmp_path, "archive", f"{name}.py", "--output", "store").returncode == 0
    (tmp_path / "store/cut.mar").write_bytes(b"PK\3\4")
    done = run(tmp_path, "check", "store")
    bad, cut, good, last = done.stdout.split("\n\n")
    assert "No module named 'no_such_library'" in bad
    assert "bad_archive" in cut
    assert "ok    load" in good
    assert (done.returncode, last) == (1, "Failed, with 2 failures.\n")


def test_a_failed_request_comes_with_its_incident(check):
    status, found = check("def handle(batch, context):\n    return batch and [batch[0]['data']]\n", "-i", "a.txt")
    frame = found["answer"]["incident"]["evidence"]["exceptions"][0]["frames"][-1]
    assert (status, frame["file"], frame["line"]) == (1, "handler.py", 2)
    assert "batch" not in found


def test_a_crash_that_needs_several_requests_is_found(check):
    source = """
    import ctypes, itertools
    calls = itertools.count()

    def handle(batch, context):
        if next(calls) == 6:
            ctypes.string_at(0)
        return ["ok"]
    """
    status, found = check(source, "-i", "a.txt")
    assert (status, found["latency"]["incident"]["evidence"]["signal"]) == (1, "SIGSEGV")


LEAKS = {
    "handler.frames": """
    class Handler:
        def initialize(self, context):
            self.frames = []

        def handle(self, batch, context):
            scratch = b"y" * 9_000_000
            frame = b"x" * 2_000_000
            for _ in range(100_000):
                pass
            self.frames.append(frame)  # here
            return [len(scratch)] * len(batch)
    """,
    "handler.TRAIL": """
    TRAIL = ()

    def remember(request_id):
        global TRAIL
        TRAIL += (request_id * 100,)  # here

    def handle(batch, context):
        for index in range(len(batch or ())):
            remember(context.get_request_id(index))
        return batch and ["ok"] * len(batch)
    """,
    "handler.handle.seen": """
    def handle(batch, context, seen={}):
        for index in range(len(batch or ())):
            seen[context.get_request_id(index)] = b"x" * 100_000  # here
        return batch and ["ok"] * len(batch)
    """,
    None: """
    import ctypes
    libc, text = ctypes.CDLL(None), b"x" * 1_000_000

    def handle(batch, context):
        scratch = b"y" * 9_000_000
        libc.strdup(text)  # here
        return batch and [len(scratch)] * len(batch)
    """,
}


@pytest.mark.parametrize("holder", LEAKS)
def test_a_leak_is_traced_to_its_line(check, holder):
    repeats = 400 if holder == "handler.TRAIL" else 24
    status, found = check(LEAKS[holder], "-i", "a.txt", "--repeat", repeats)
    number = next(number for number, line in enumerate(LEAKS[holder].splitlines()) if line.endswith("# here"))
    assert (status, found["leak"]["data"]["holder"]) == (1, holder)
    assert f"handler.py line {number}: " in found["leak"]["text"]


@pytest.mark.parametrize(("most", "verdict"), [(3, "ok"), (1000, "warn")])
def test_a_bounded_cache_is_no_leak(check, most, verdict):
    source = f"""
    import collections
    recent = collections.deque(maxlen={most})

    def handle(batch, context):
        recent.append(b"x" * 500_000)
        return batch and ["ok"] * len(batch)
    """
    status, found = check(source, "-i", "a.txt", "--repeat", 40)
    assert (status, found["leak"]["verdict"]) == (0, verdict)


@pytest.mark.parametrize(
    ("answers", "flags", "status", "verdict", "words"),
    [
        ("[data[0]['body']]", (), 0, "warn", "read only data[0]"),
        ("[data[0]['body']]", ("--strict",), 1, "warn", "read only data[0]"),
        ("[data[0]['body']] * len(data)", ("--batch-size", 3), 1, "fail", "reads only data[0]"),
        ("[row['body'] for row in data][::-1]", ("-i", "b.txt", "--batch-size", 2), 1, "fail", "another input"),
        (
            "[1 / (len(data) == context.system_properties['batch_size'])] * len(data)",
            (),
            0,
            "warn",
            "A batch of 1 fails",
        ),
        ("(context.set_response_content_type(0, 'text/csv') or ['a'] * len(data))", (), 0, "warn", "not text/csv"),
        ("[0.5 + len(data) * 1e-7] * len(data)", (), 0, "ok", "same answers"),
        ("[__import__('random').random() for _ in data]", (), 0, "ok", "an answer for each"),
    ],
)
def test_batches(check, answers, flags, status, verdict, words):
    code, found = check(f"def handle(data, context):\n    return data and {answers}\n", "-i", "a.txt", *flags)
    assert (code, found["batch"]["verdict"]) == (status, verdict)
    assert words in found["batch"]["text"]


def test_loads_that_answer_differently_are_not_blamed_on_batches_or_forks(check):
    source = "import os\nBIAS = os.urandom(4).hex()\ndef handle(batch, context): return batch and [BIAS] * len(batch)"
    status, found = check(source, "-i", "a.txt", "--repeat", 8)
    assert (status, *(found[name]["verdict"] for name in ("reload", "batch", "preload"))) == (0, "warn", "ok", "ok")
    assert "Two loads of the model answer a.txt differently" in found["reload"]["text"]


def test_weights_that_were_never_loaded_and_a_missing_eval_fail(check):
    source = """
    import torch
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 8))
    model.load_state_dict({"head.weight": torch.ones(8, 2)}, strict=False)

    def handle(batch, context):
        return batch and [model(torch.eye(2)).tolist() for _ in batch]
    """
    status, found = check(source, "-i", "a.txt", "--repeat", 8)
    assert (status, *(found[name]["verdict"] for name in ("eval", "reload", "batch"))) == (1, "fail", "fail", "ok")
    assert found["eval"]["data"]["layers"] == ["Sequential.0"] and "model.eval()" in found["eval"]["text"]
    assert found["reload"]["data"]["random_weights"] == ["Sequential.1.weight", "Sequential.1.bias"]


def test_descriptors_temporary_files_and_processes_that_pile_up_are_found(check, tmp_path):
    source = """
    import os, tempfile

    def handle(batch, context):
        if batch:
            tempfile.mkstemp(suffix=".leaked")
            os.posix_spawnp("true", ["true"], {})
        return batch and ["ok"] * len(batch)
    """
    (tmp_path / "temp").mkdir()
    status, found = check(source, "-i", "a.txt", "--repeat", 40, TMPDIR=str(tmp_path / "temp"))
    assert status == 1 and not list(tmp_path.rglob("*.leaked"))
    for name in ("descriptors", "temp_files", "processes"):
        assert (found[name]["verdict"], found[name]["data"]["per_request"]) == ("fail", 1)


def test_a_pool_that_fills_and_a_file_that_is_removed_are_no_leak(check):
    source = """
    import subprocess, tempfile
    pool = []

    def handle(batch, context):
        if len(pool) < 5:
            pool.append(tempfile.NamedTemporaryFile())
        with tempfile.TemporaryDirectory():
            subprocess.run(["true"])
        return batch and ["ok"] * len(batch)
    """
    _, found = check(source, "-i", "a.txt", "--repeat", 40)
    assert not found.keys() & {"descriptors", "temp_files", "processes", "reload"}


def test_an_answer_that_forking_changes_fails_a_model_that_preloads(check):
    source = """
    import os
    loaded_in = os.getpid()

    def handle(batch, context):
        return batch and [{"at_home": os.getpid() == loaded_in} for _ in batch]
    """
    status, found = check(source, "-i", "a.txt", config={"preloadModel": True})
    assert (status, found["preload"]["verdict"]) == (1, "fail")
    assert '{"at_home": false}' in found["preload"]["text"]


def test_a_model_that_cannot_be_forked_or_lacks_its_gpu_is_told_so(check):
    source = "import socket\nconnection = socket.socketpair()\n" + SHOUT
    status, found = check(source, "-i", "a.txt", config={"deviceType": "gpu"})
    assert (status, found["preload"]["verdict"], found["gpu"]["verdict"]) == (0, "skip", "warn")
    assert "socket" in found["preload"]["text"]


@pytest.mark.parametrize(
    ("top", "status", "words"),
    [
        ("weights = torch.ones(1 << 30, device='cuda')", 0, "A test kernel ran on it."),
        ("", 0, "no test kernel was run"),
        ("torch.cuda.is_available = lambda: False", 1, "fell back to the CPU"),
    ],
)
def test_the_gpu_check_with_a_pretended_card(check, tmp_path, top, status, words):
    code, found = check(f"import torch\n{top}\n{SHOUT}", **stand_in_variables(tmp_path / "gpus", 1))
    assert (code, found["gpu"]["data"]["name"]) == (status, "NVIDIA A10G")
    assert words in found["gpu"]["text"]


def test_a_continuous_batch_is_read_to_its_end(check):
    source = """
    left = {}

    def handle(batch, context):
        if batch:
            ids = list(context.request_ids.values())
            pieces = [left.setdefault(id, list(row.get("body", ""))).pop() for id, row in zip(ids, batch)]
            context.stopping_criteria = [lambda _, id=id: not left[id] and not left.pop(id) for id in ids]
            return pieces
    """
    status, found = check(source, "-i", "a.txt", "--repeat", 8, config={"continuousBatching": True, "batchSize": 2})
    assert (status, found["answer"]["data"]["text"], found["batch"]["verdict"]) == (0, "olleh", "ok")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("gone.mar",), "gone.mar: No such file"),
        (("shout.py", "-i", "gone.txt"), "Cannot read gone.txt"),
        (("shout.py", "--pdb", "--json"), "cannot go with --json"),
    ],
)
def test_a_mistake_gets_one_line(tmp_path, words, message):
    done = run(write(tmp_path, shout_py=SHOUT), "check", *words)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert message in done.stderr


def test_pdb_stops_at_a_breakpoint_at_ctrl_c_and_at_an_exception(tmp_path):
    source = """
    import signal, time

    def handle(batch, context):
        if batch:
            word = batch[0]["body"]
            breakpoint()
            signal.signal(signal.SIGINT, signal.default_int_handler)  # `continue` has given it to pdb
            try:
                print("asleep", flush=True); time.sleep(600)
            except KeyboardInterrupt:
                raise ValueError(word * 2) from None
    """
    with Terminal(write(tmp_path, model_py=source, a_txt="hello"), "check", "model.py", "-i", "a.txt", "--pdb") as tty:
        tty.expect("(Pdb)")
        tty.type("p word.upper()\n")
        tty.expect("'HELLO'")
        tty.type("continue\n")
        tty.expect("asleep\r\n")
        tty.type("\x03")
        tty.expect("ValueError: hellohello")
        tty.expect("(Pdb)")
        tty.type("p len(word) * 111\nquit\n")
        tty.expect("555")
        assert tty.finish() == 1


def test_pdb_prints_the_answer_when_nothing_stops_it(tmp_path):
    done = run(write(tmp_path, shout_py=SHOUT, a_txt="hello"), "check", "shout.py", "-i", "a.txt", "--pdb")
    assert (done.returncode, done.stderr) == (0, "")
    assert '"said": "HELLO"' in done.stdout


def test_an_interrupt_ends_the_worker_and_clears_up(tmp_path):
    write(tmp_path, slow_py="import os, time\nopen('pid', 'w').write(str(os.getpid()))\ntime.sleep(600)\n")
    (tmp_path / "temp").mkdir()
    with Terminal(tmp_path, "check", "slow.py", TEMP=str(tmp_path / "temp")) as tty:
        tty.expect("Loading slow 1.0")
        wait_for(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text(), "the load to begin")
        tty.type("\x03")
        assert tty.finish() == 128 + signal.SIGINT
    assert "Traceback" not in tty.screen
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))
    assert not list((tmp_path / "temp").iterdir())
