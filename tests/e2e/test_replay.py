"""`capture_failures`, `stoker replay` and `stoker why --export`, on the journal of a server that has gone."""

import json
import shutil
import stat
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from harness import wait_for
from requests.exceptions import ChunkedEncodingError

from stoker.store.captures import read_capture, write_capture
from support.commands import Terminal, run, write
from support.server import Stoker

HANDLER = """
import ctypes, time
from ts.utils.util import PredictionException

seen = []

def answer(text, context, place):
    if text == "crash":
        ctypes.string_at(0)
    if text == "hang":
        time.sleep(600)
    if text == "header" and context.get_request_header(place, "X-Api-Key") == "swordfish-1234":
        raise PermissionError
    if text == "again" and (seen.append(text) or len(seen) > 1):
        raise OverflowError
    if text.startswith("raise"):
        return {}[text]
    return text.upper()

def handle(batch, context):
    if batch is None:
        return
    texts = [row["body"] for row in batch]
    assert not {"oil", "water"} <= set(texts)
    return [answer(text, context, place) for place, text in enumerate(texts)]
"""
MENDED = "def handle(batch, context):\n    return batch and ['mended' for _ in batch]\n"
REJECTING = """
from ts.utils.util import PredictionException

def handle(batch, context):
    if batch:
        raise PredictionException("No.", {})
"""
TYPED = """
from collections.abc import Iterator

class Model:
    def predict(self, text: str) -> str:
        return text

    def v1_completions(self, prompt: str) -> Iterator[str]:
        yield "Once"
        raise LookupError(prompt)
"""
BATCHING = "batchSize: 3\nmaxBatchDelay: 60000\n"
SECRETS = {"Authorization": "Bearer opensesame-99", "Cookie": "id=chocolate-chip", "X-Api-Key": "swordfish-1234"}


def send(server, model, text, **headers):
    reply = server.predict(model, data=text, headers={"Content-Type": "text/plain", **headers})
    assert reply.status_code >= 500, reply.text
    return reply


@pytest.fixture(scope="module")
def gone():
    """A stopped server. `ids` has its incidents, and `culprit` the id of the request that failed a batch."""
    with Stoker() as server, ThreadPoolExecutor(3) as pool:
        write(server.root / "lone", handler_py=HANDLER)
        (server.root / "lone/model-config.yaml").write_text("responseTimeout: 2")
        write(server.root / "batched", handler_py=HANDLER)
        (server.root / "batched/model-config.yaml").write_text(BATCHING)
        write(server.root, typed_py=TYPED)
        settings = ["--set=capture_failures=true", "--set=capture_max_bytes=400000"]
        server.serve("lone", "batched", "typed.py", *settings)
        server.wait_healthy()
        replies = {text: send(server, "lone", text) for text in ("crash", "hang", "raise")}
        assert server.predict("lone", data="again", headers={"Content-Type": "text/plain"}).ok
        replies["again"] = send(server, "lone", "again")
        replies["header"] = send(server, "lone", "header", **SECRETS, **{"X-Mode": "fast"})
        for name, texts in {"batch": ["a", "raise", "b"], "mix": ["oil", "water", "c"]}.items():
            batch = list(pool.map(lambda text: send(server, "batched", text), texts))
            replies[name] = batch[1]
        replies["cut"], *_ = pool.map(lambda text: send(server, "batched", text), ["crash", "d", "e" * 200_000])
        server.ids = {name: reply.json()["incident"] for name, reply in replies.items()}
        with pytest.raises(ChunkedEncodingError):
            server.inference.post("/v1/completions", json={"model": "typed", "prompt": "a tale", "stream": True})
        server.ids["stream"] = server.incidents("typed")[0]["id"]
        server.culprit = replies["batch"].headers["x-request-id"]
        server.stop()
        write(server.root, mended_py=MENDED)
        yield server


def replay(server, name, *words, **options):
    return run(server.root, "replay", server.ids[name], *words, **options)


@pytest.mark.parametrize(
    ("name", "evidence"), [("crash", "SIGSEGV"), ("hang", "time.sleep(600)"), ("raise", "KeyError: 'raise'")]
)
def test_a_failure_recurs_after_the_server_has_gone_and_not_once_it_is_mended(gone, name, evidence):
    done = replay(gone, name)
    assert done.returncode == 1, done.stderr
    assert evidence in done.stdout and done.stdout.endswith("The failure recurs.\n")
    done = replay(gone, name, "mended.py")
    assert done.returncode == 0, done.stdout
    assert done.stdout.endswith(": mended\nThe failure does not recur.\n")


def test_without_a_target_the_model_is_run_as_it_now_is(gone):
    handler = gone.root / "lone/handler.py"
    try:
        for source, code, words in [
            (REJECTING.format(400), 0, "does not recur"),
            (REJECTING.format(503), 1, "fails in another way"),
            ("import absent_package", 2, "absent_package"),
        ]:
            handler.write_text(source)
            done = replay(gone, "raise")
            assert (done.returncode, words in done.stdout + done.stderr) == (code, True), done
    finally:
        write(gone.root / "lone", handler_py=HANDLER)


def test_a_failure_is_not_called_mended_while_nothing_has_changed(gone):
    used = write(
        shutil.copytree(gone.root / "lone", gone.root / "used"), serve_log="a", nohup_out="b", key_file_json="{}"
    )
    shutil.copy(gone.root / f"logs/stoker/captures/{gone.ids['again']}-1.zip", used / "incident.zip")
    for words in ([], ["used", "--timeout", 60, "--header", "X-Mode: fast"]):
        done = replay(gone, "again", *words)
        assert done.returncode == 2 and "files, packages and settings are as they were" in done.stdout
    (shutil.copytree(gone.root / "lone", gone.root / "with_labels") / "labels.txt").write_text("cat")
    assert replay(gone, "again", "with_labels").returncode == 0


def test_a_typed_handlers_stream_is_replayed_on_the_route_that_it_came_by(gone):
    done = replay(gone, "stream", "--header", "X-Mode: fast")
    assert done.returncode == 1 and "LookupError: a tale" in done.stdout
    write(gone.root, routeless_py="def predict(text: str) -> str:\n    return text\n")
    for target in ("mended.py", "routeless.py"):
        done = replay(gone, "stream", target)
        assert done.returncode == 2 and "/v1/completions, which this model does not serve" in done.stderr, done.stdout


def test_the_request_that_failed_a_batch_is_found(gone):
    report = json.loads(replay(gone, "batch", "--json").stdout)
    assert (report["verdict"], len(report["requests"]), report["code_changed"]) == ("recurs", 3, False)
    assert [request["id"] for request in report["requests"] if request["at_fault"]] == [gone.culprit]


def test_requests_that_fail_only_together_are_batched_again_by_a_handler_with_no_yaml(gone):
    write(gone.root, bare_py=HANDLER)
    done = replay(gone, "mix", "bare.py")
    assert done.returncode == 1 and "They fail only as a batch." in done.stdout


def test_a_batch_that_was_not_kept_whole_proves_no_mend(gone):
    done = replay(gone, "cut", "mended.py")
    assert done.returncode == 2 and "was not kept, because its batch was larger than" in done.stdout


def test_captures_are_private_and_hold_no_credentials(gone):
    folder = gone.root / "logs/stoker/captures"
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == {0o600}
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    stored = (folder / f"{gone.ids['header']}-1.zip").read_bytes()
    assert b"X-Mode" in stored and b"fast" in stored
    assert not [value for value in SECRETS.values() if value.split()[-1].encode() in stored]


def test_a_failure_that_needs_a_hidden_credential_is_not_called_mended(gone):
    done = replay(gone, "header")
    assert done.returncode == 2 and "credential that was not kept: Authorization, Cookie, X-Api-Key" in done.stdout
    assert replay(gone, "header", "--header", "x-api-key: swordfish-1234").returncode == 1


def test_pdb_opens_where_the_handler_raised(gone):
    with Terminal(gone.root, "replay", gone.ids["raise"], "--pdb") as terminal:
        terminal.expect("(Pdb)")
        terminal.type("p text * 2\n")
        terminal.expect("'raiseraise'")
        terminal.type("q\n")
        assert terminal.finish() == 1


def test_pdb_shows_the_line_of_a_crash_and_cannot_clear_a_hang(gone):
    done = replay(gone, "crash", "--pdb")
    assert done.returncode == 1 and "in answer" in done.stderr
    assert replay(gone, "hang", "mended.py", "--pdb").returncode == 2


def test_an_export_replays_elsewhere_and_lists_how_the_packages_differ(gone, tmp_path):
    assert f"`stoker replay {gone.ids['raise']}`" in run(gone.root, "why", gone.ids["raise"]).stdout
    export = tmp_path / "incident.zip"
    assert run(gone.root, "why", gone.ids["raise"], "--export", export).returncode == 0
    assert stat.S_IMODE(export.stat().st_mode) == 0o600
    assert zipfile.ZipFile(export).read("batch-1/request-1/input-1") == b"raise"
    capture = read_capture(export)
    write_capture(export, replace(capture, model=replace(capture.model, path="/absent", url="http://127.0.0.1/m.mar")))
    done = run(tmp_path, "replay", export)
    assert done.returncode == 2 and "/absent, which is not on this machine. Name its handler" in done.stderr

    shutil.copytree(gone.root / "lone", tmp_path / "copy")
    (tmp_path / "site/New_Thing-1.2.dist-info").mkdir(parents=True)
    (tmp_path / "site/New_Thing-1.2.dist-info/METADATA").write_text("Name: New_Thing\nVersion: 1.2\n")
    done = run(tmp_path, "replay", export, "copy", "--json", PYTHONPATH=str(tmp_path / "site"))
    assert done.returncode == 1
    assert json.loads(done.stdout)["packages"] == [{"name": "new-thing", "captured": None, "here": "1.2"}]

    export.write_bytes(export.read_bytes()[:-40])
    for words in (["replay", export, "copy"], ["compare", "copy", "copy", "--input", export]):
        done = run(tmp_path, *words)
        assert done.returncode == 2 and "is not a whole capture" in done.stderr


def test_compare_takes_captured_requests(gone):
    done = run(gone.root, "compare", "lone", "mended.py", "--input", gone.ids["batch"], "--repeat", "1", "--json")
    found = {row["input"]: row["differences"][0] for row in json.loads(done.stdout)["inputs"]}
    assert (done.returncode, len(found)) == (1, 3)
    assert found[f"{gone.ids['batch']}, request {gone.culprit}"] == {"path": "status", "old": "503", "new": "200"}


def test_nothing_is_kept_by_default(fresh):
    write(fresh.root, handler_py=HANDLER)
    fresh.serve("handler.py")
    fresh.wait_healthy()
    id = send(fresh, "handler", "raise").json()["incident"]
    fresh.stop()
    assert not (fresh.root / "logs/stoker/captures").exists()
    done = run(fresh.root, "replay", id)
    assert done.returncode == 2 and "only with capture_failures=true" in done.stderr
    done = run(fresh.root, "replay", "0123abcd")
    assert done.returncode == 2 and "There is no incident 0123abcd" in done.stderr


def test_an_archive_is_replayed_beside_its_torchserve_with_that_servers_settings(fresh):
    fresh.start(capture_failures="true", decode_input_request="false")
    source = "def handle(batch, context):\n    return batch and [row['body'].encode() for row in batch]\n"
    assert fresh.load("m", source).ok
    id = send(fresh, "m", "text").json()["incident"]
    for _ in range(10):
        send(fresh, "m", "text")
    assert run(fresh.root, "replay", id).returncode == 1
    assert run(fresh.root, "replay", id, "--set", "decode_input_request=true").returncode == 0
    folder = fresh.root / "logs/stoker/captures"
    wait_for((folder / f"{id}-3.zip").exists, "the captures")
    assert len(list(folder.iterdir())) == 3
