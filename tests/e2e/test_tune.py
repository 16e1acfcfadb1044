"""`stoker tune` on real workers. The handlers sleep, so that their speed does not depend on the machine's load."""

import json
import signal
import subprocess
import sys
import zipfile

import psutil
import pytest
from harness import wait_for

from support.commands import Terminal, environment, run, write

NARROW = ("--max-workers", 1, "--max-batch-size", 4, "--set", "default_workers_per_model=1")
# The command with shorter measurements, for cases that do not turn on their accuracy.
BRIEF = """
from stoker.check.tune import bench
from stoker.cli.main import main
bench.SECONDS.update(dict.fromkeys(bench.SECONDS, 0.1))
main()
"""

TYPED = """
import time

def predict_batch(text: list[str]) -> list[str]:
    time.sleep(0.1)
    return [each.upper() for each in text]
"""

ENDLESS = """
from collections.abc import Iterator

def predict(text: str) -> Iterator[str]:
    while True:
        yield text * 100_000
"""

SPELLER = """
import time

words, sent = {}, {}

def handle(batch, context):
    if batch:
        time.sleep(0.06)
        ids = [context.get_request_id(index) for index in range(len(batch))]
        for id, row in zip(ids, batch):
            if id not in words:
                words[id], sent[id] = row["body"], 0
        letters = [words[id][sent[WHOSE]:][:1] for id in ids]
        sent.update({id: sent[id] + 1 for id in ids})
        context.stopping_criteria = [lambda _, id=id: sent[id] == 5 for id in ids]
        return letters
"""


def sleeper(answer):
    """A handler whose batches all cost the same, so that the largest wins unless it is rejected."""
    return f"""
    import os, random, time

    def handle(batch, context):
        time.sleep(0.1 if batch else 0)
        return batch and ({answer})
    """


@pytest.fixture
def folder(tmp_path):
    write(tmp_path / "inputs", a_txt="hello", b_txt="world", c_txt="again")
    return tmp_path


def briefly(folder, *words):
    """On one CPU, so that there are few settings on any machine."""
    cpu = psutil.Process().cpu_affinity()[-1]
    command = map(str, ["taskset", "-c", cpu, sys.executable, "-c", BRIEF, "tune", "model", *words])
    return subprocess.run(list(command), cwd=folder, env=environment(), capture_output=True, text=True, timeout=200)


def tune(folder, source, *flags, inputs="inputs"):
    write(folder / "model", handler_py=source)
    done = briefly(folder, "--input", inputs, "--json", *NARROW, *flags)
    assert done.stderr == ""
    found = json.loads(done.stdout)
    assert done.returncode == (0 if found["best"] else 1)
    return found


def test_it_finds_the_batch_size_shows_the_trade_and_writes_what_a_server_then_uses(fresh):
    write(fresh.root / "inputs", a_txt="hello", b_txt="world")
    source = sleeper('[{"said": row["body"].upper(), "pid": os.getpid()} for row in batch]')
    mine = "# Mine.\nbatchSize: 1  # for now\nhandler:\n    batchSize: 3\n"
    model = write(fresh.root / "model", handler_py=source, **{"model-config_yaml": mine})
    with Terminal(fresh.root, "tune", "model", "-i", "inputs", "--write", *NARROW, COLUMNS="120") as terminal:
        assert terminal.finish() == 0
    for text in (
        "━━━",
        "Trying 1 worker",
        "Requests/s",
        "as it is now",
        "Requests a second against p99 latency",
        "were not compared: $.pid",
        "batches of up to 4. That serves",
        "Written to model/model-config.yaml.",
    ):
        assert text in terminal.screen
    written = (model / "model-config.yaml").read_text()
    assert written.startswith(mine.replace("batchSize: 1", "batchSize: 4"))
    assert "\nthreads: " in written and written.endswith("maxBatchDelay: auto\n")
    fresh.serve("model")
    fresh.wait_healthy()
    assert (fresh.describe("model")["batchSize"], len(fresh.pids("model"))) == (4, 1)


def test_a_typed_handler_is_tuned_and_gets_a_yaml_file(folder):
    found = tune(folder, TYPED, "--write")
    assert found["best"]["batch_size"] == 4 and found["best"]["requests_per_second"] <= 40
    assert found["written"] == "model/model-config.yaml"
    assert "batchSize: 4\n" in (folder / found["written"]).read_text()


TYPES_THE_FIRST = "context.set_response_content_type(0, 'image/png')"


@pytest.mark.parametrize(
    "answer, inputs, rejected, said",
    [
        ('[row["body"] for row in batch[::-1]]', "inputs", "answers", "changes (body: "),
        ('[batch[0]["body"]]', "inputs", "fails", "fails."),
        ('[batch[0]["body"]] * len(batch)', "inputs/a.txt", "answers", "as if the handler read only data[0]"),
        (f"{TYPES_THE_FIRST} or [row['body'] for row in batch]", "inputs", "answers", "changes (content-type: "),
        (
            '[batch[at]["body"] for at in range(context.system_properties["batch_size"])]',
            "inputs",
            "fails",
            "IndexError",
        ),
    ],
)
def test_a_handler_that_is_wrong_in_batches_gets_none(folder, answer, inputs, rejected, said):
    found = tune(folder, sleeper(answer), inputs=inputs)
    assert found["yaml"]["batchSize"] == 1
    batched = [trial for trial in found["trials"] if trial["batch_size"] > 1]
    assert batched and all(trial["rejected"] == rejected and said in trial["reason"] for trial in batched)


@pytest.mark.parametrize("whose_position, size", [("id", 4), ("ids[0]", 1)])
def test_a_continuous_batch_must_be_right_for_a_request_that_joins_late(folder, whose_position, size):
    write(folder / "model", **{"model-config_yaml": "continuousBatching: true"})
    found = tune(folder, SPELLER.replace("WHOSE", whose_position))
    assert found["yaml"]["batchSize"] == size


def test_answers_that_cannot_be_compared_leave_the_batch_size_alone(folder):
    write(folder / "model", handler_py=sleeper("[str(random.random()) for _ in batch]"))
    found = json.loads(briefly(folder, "-i", "inputs", "--json", "--max-workers", 1).stdout)
    assert {trial["batch_size"] for trial in found["trials"]} == {1}
    assert "no batch size above 1 was tried" in found["notes"][1]


# It stands for a clock that moves on only after the reference answers and their repeats, which take two loads.
LATE = "os.path.getsize(LOADS) > 2"
COUNTS_LOADS = "\n    LOADS = {!r}\n    with open(LOADS, 'a') as loads:\n        loads.write('.')"


@pytest.mark.parametrize(
    "answer, varying, size",
    [
        (f'[{{"said": row["body"], "at": {LATE}}} for row in batch]', "$.at", 4),
        (f'[{{"said": row["body"], "at": {LATE}}} for row in batch[::-1]]', "$.at", 1),
        ('[{"said": (x := row["body"]), "cached": x in SEEN or SEEN.add(x)} for row in batch]', "$.cached", 4),
    ],
)
def test_a_part_that_begins_to_vary_later_rejects_no_setting_and_hides_no_fault(folder, answer, varying, size):
    write(folder / "inputs", d_txt="four")
    found = tune(folder, sleeper(answer) + COUNTS_LOADS.format(str(folder / "loads")) + "\n    SEEN = set()")
    assert found["yaml"]["batchSize"] == size
    assert found["notes"][0].endswith(f"were not compared: {varying}.")


def test_answers_with_ever_new_keys_are_not_asked_for_without_end(folder):
    found = tune(folder, sleeper("[{os.urandom(8).hex(): 1} for _ in batch]"))
    assert {trial["rejected"] for trial in found["trials"]} == {"answers"}


def test_answers_that_later_cannot_be_compared_leave_the_batch_size_alone(folder):
    source = sleeper(f'[row["body"] + str({LATE}) for row in batch[::-1]]') + COUNTS_LOADS.format(str(folder / "loads"))
    write(folder / "model", handler_py=source)
    found = json.loads(briefly(folder, "-i", "inputs", "--json", "--max-workers", 1).stdout)
    assert {trial["batch_size"] for trial in found["trials"]} == {1} and found["yaml"]["batchSize"] == 1
    assert "no batch size above 1 was tried" in found["notes"][1]


@pytest.mark.parametrize("present", ["minWorkers: 2\nbatchSize: 2", "batchSize: 8"])
def test_a_present_setting_beyond_the_flags_does_not_win(folder, present):
    write(folder / "model", **{"model-config_yaml": present})
    found = tune(folder, sleeper('[row["body"] for row in batch]'))
    assert {trial["workers"] for trial in found["trials"]} == {1}
    assert max(trial["batch_size"] for trial in found["trials"]) == found["yaml"]["batchSize"] == 4


def test_a_handler_that_reads_its_yaml_finds_the_setting_that_is_tried(folder):
    write(folder / "model", **{"model-config_yaml": "batchSize: 2"})
    note = f'open({str(folder / "seen")!r}, "a").write(str(len(batch) <= context.model_yaml_config["batchSize"]))'
    found = tune(folder, sleeper(f'{note} and [row["body"] for row in batch]'))
    assert found["yaml"]["batchSize"] == 4 and "False" not in (folder / "seen").read_text()


# The size that the worker was loaded with. It is read where no search of the source can see, as in a library.
TOLD = 'context.system_properties["batch" "_size"]'


def test_larger_batches_are_tried_on_the_same_workers_but_the_winner_is_loaded_afresh(folder):
    note = f'open({str(folder / "seen")!r}, "a").write("%d %d\\n" % ({TOLD}, len(batch)))'
    found = tune(folder, sleeper(f'{note} and [row["body"] for row in batch]'))
    assert found["yaml"]["batchSize"] == 4
    assert {"1 4", "4 4"} <= set((folder / "seen").read_text().splitlines())


@pytest.mark.parametrize("rows", [f"batch[: {TOLD}]", f"(batch[: {TOLD}] * 4)[: len(batch)]"])
def test_a_setting_that_is_wrong_only_on_workers_that_were_loaded_for_another_is_not_rejected(folder, rows):
    found = tune(folder, sleeper(f'[row["body"] for row in {rows}]'))
    assert found["yaml"]["batchSize"] == 4 and not any(trial["rejected"] for trial in found["trials"])


def test_where_no_setting_is_within_the_limits_nothing_is_written(folder):
    write(folder / "model", handler_py=sleeper('[row["body"] for row in batch]') + "\n    BIG = b'x' * (50 << 20)")
    limits = ("--p99", "50ms", "--memory", "40MB", "--max-batch-size", 1, "--max-workers", 1)
    done = briefly(folder, "-i", "inputs", "--write", *limits)
    assert done.returncode == 1 and "over --memory" in done.stdout
    assert "No setting is within the limits: the lowest p99 was" in done.stdout
    assert not (folder / "model" / "model-config.yaml").exists()


def test_an_interrupt_ends_the_workers(folder):
    write(folder / "model", handler_py=sleeper('[row["body"] for row in batch]'))
    with Terminal(folder, "tune", "model", "-i", "inputs") as terminal:
        terminal.expect("Trying")
        tuner = psutil.Process(terminal.process.pid)
        children = wait_for(lambda: tuner.children(recursive=True), "a worker")
        tuner.send_signal(signal.SIGINT)
        assert terminal.finish() == 130
    assert not psutil.wait_procs(children, timeout=30)[1]


@pytest.mark.parametrize(
    "words, said",
    [
        (["model"], "Pass --input FILE_OR_FOLDER"),
        (["model", "-i", "inputs", "--p99", "200"], "with its unit, such as 200ms"),
        (["model", "-i", "inputs", "--memory", "4"], "give a unit"),
        (["model", "-i", "inputs"], "fails. Tuning needs inputs that the model answers."),
        (["endless", "-i", "inputs"], "is a stream that had not ended after"),
        (["sequences", "-i", "inputs"], "has sequenceBatching"),
        (["own_threads", "-i", "inputs", "--write"], "has a threads key that is not a number of threads"),
        (["model/handler.py", "-i", "inputs", "--write"], "is a single file, which has no YAML"),
        (["m.mar", "-i", "inputs", "--write"], "m.mar is an archive. Tune the folder that it was packed from"),
        (["hf://owner/name", "-i", "inputs", "--write"], "hf://owner/name is not on this machine"),
        (["unpacked", "-i", "inputs", "--write"], 'add "configFile": "model-config.yaml"'),
    ],
)
def test_what_cannot_be_tuned_or_written_is_refused_with_the_reason(folder, words, said):
    write(folder / "model", handler_py=sleeper("[1 / 0]"))
    write(folder / "endless", handler_py=ENDLESS)
    write(folder / "sequences", handler_py="", **{"model-config_yaml": "sequenceBatching: true"})
    write(folder / "own_threads", handler_py="", **{"model-config_yaml": "threads: auto"})
    write(write(folder / "unpacked") / "MAR-INF", MANIFEST_json='{"model": {"handler": "handler.py"}}')
    zipfile.ZipFile(folder / "m.mar", "w").close()
    done = run(folder, "tune", *words, HF_HUB_OFFLINE="1")
    assert done.returncode == 1 and said in done.stderr and "Traceback" not in done.stderr
