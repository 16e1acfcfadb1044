"""Runs the table of differences in docs/migrating.md against Stoker and against the real TorchServe.

A case is tied to its row by the opening words of TorchServe's cell, and gives what each server must show.
"""

import gzip
import json
import re
import socket
import subprocess
import sys
from pathlib import Path

import grpc
import pytest
import requests
from harness import PATIENCE, wait_for

from support.archives import running_site, zipped
from support.other_user import as_nobody
from support.peer import PROBE, Peer, status

MANUAL = Path(__file__).parents[2] / "docs" / "migrating.md"
CASES = {}
LIMIT = 100_000


def row(opening, theirs, ours, observe=None):
    assert theirs != ours

    def keep(observe):
        CASES[opening] = observe, {"torchserve": theirs, "stoker": ours}

    return keep(observe) if observe else keep


@pytest.fixture(scope="module", params=["stoker", "torchserve"])
def peer(request, theirs):
    with Peer(theirs if request.param == "torchserve" else Path(sys.executable).parent) as s:
        s.kind = request.param
        s.env.pop("OMP_NUM_THREADS", None)
        s.add("m", PROBE)
        limits = {"max_request_size": LIMIT, "max_response_size": LIMIT, "default_response_timeout": 300}
        s.start("m", allowed_urls="http://127.0.0.1:[0-9]+/allowed/.*", install_py_dep_per_model="true", **limits)
        yield s


def idle(s, name, config=None, **parameters):
    """Registers a model without workers."""
    return s.register(s.add(name, PROBE, config), **parameters)


def sent(s, body, media_type, **headers):
    reply = s.predict("m", data=body, headers={"Content-Type": media_type, **headers})
    return reply.text if reply.ok else reply.status_code


def patience(s):
    """For a request that TorchServe never answers. Only the wait for no answer may be short."""
    return 3 if s.kind == "torchserve" else PATIENCE


def rpc_failure(s, name, code, model="m"):
    try:
        s.rpc(name, model_name=model, input={"run": code.encode()})
    except grpc.RpcError as error:
        return error.details()


def first_bytes_after(s, request):
    """What a second request on the same connection gets."""
    with socket.create_connection(("127.0.0.1", s.inference.port), PATIENCE) as connection:
        connection.sendall(request)
        reply = connection.makefile("rb")
        head = b"".join(iter(reply.readline, b"\r\n"))
        reply.read(int(re.search(rb"(?i)content-length: (\d+)", head)[1]))
        try:
            connection.sendall(b"GET /ping HTTP/1.1\r\nHost: localhost\r\n\r\n")
            return reply.read(4)
        except ConnectionError:
            return b""


# Starting and stopping

row("`/ping` and KServe's readiness", 200, 503, lambda s: s.life["ping"])
row("A loading worker", "UNLOADING", "LOADING", lambda s: s.life["worker"])
row("A failed start", 0, 1, Peer.exit_status_with_a_port_taken)
row("A start-up archive", 200, 500, lambda s: s.guarded["ping"])
row("A misspelt key", True, False, lambda s: s.starts_with(alowed_urls="file:///models/.*"))
row("Requests in flight", False, True, lambda s: s.life["in_flight"])
row(
    "A restore is silent",
    (["m"], False),
    (["other"], True),
    lambda s: (s.life["restored"], s.life["restored_needs_key"]),
)

# Access

row("8 characters", 8, 64, lambda s: s.guarded["key_length"])
row("A model named `tokenizer`", (400, False), (404, True), lambda s: (s.guarded["tokenizer"], s.guarded["preflight"]))
row("`POST /workflows`", 404, 405, lambda s: s.guarded["workflow"])
row("Any web page", True, False, lambda s: s.management.put("/models/m", headers={"Origin": "https://a.example"}).ok)
row("TLS 1.2", "TLSv1.2", "TLSv1.3", lambda s: s.guarded["tls"])
row("`https` without", False, True, lambda s: s.starts_with(inference_address="https://127.0.0.1:{port}"))
row("`/v2` spells", (True, 400), (False, 200), lambda s: ("extenstion" in s.guarded["v2_keys"], s.guarded["v2_probe"]))


@row("Any user", True, False)
def _(s):
    with as_nobody():
        return s.management.put("/models/m/1.0/set-default").ok


# Management

row("No header names", None, "1.0", lambda s: s.predict("m", json={}).headers.get("x-model-version"))
row("`memoryUsage`", False, True, lambda s: {"state", "incidents", "notices"} <= set(s.describe("m")))
row("A management parameter", 200, 400, lambda s: s.management.get("/models?limit=many").status_code)
row("A last page", True, False, lambda s: "nextPageToken" in s.management.get(f"/models?limit={len(s.names())}").json())
row("`minWorkers` without", 0, 1, lambda s: idle(s, "min", {"minWorkers": 1}) and s.describe("min")["minWorkers"])
row("Any YAML", 120, 300, lambda s: idle(s, "yaml", {"batchSize": 2}) and s.describe("yaml")["responseTimeout"])
row("`ListModels`", False, True, lambda s: bool(json.loads(s.rpc("ListModels").msg)["models"]))


@row("A bad management call", [404, 500, 500, 500, 200], [400, 400, 400, 400, 405])
def _(s):
    s.write("store/junk.war", "junk")
    idle(s, "negative")
    calls = ["POST /models?url=", f"POST /models?url={s.add('headless', handler=None)}", "POST /workflows?url=junk.war"]
    calls += ["PUT /models/negative?min_worker=-1", "GET /models/m/1.0/set-default"]
    return [s.management.request(*each.split()).status_code for each in calls]


@row("A failed synchronous register", (500, False), (500, True))
def _(s):
    reply = s.load("broken", "import absent_package")
    return reply.status_code, "incident" in reply.json()


@row("`allowed_urls`", True, False)
def _(s):
    with running_site() as site:
        site.pages["/elsewhere/far.mar"] = (s.store / s.add("far", file="far.zip")).read_bytes()
        site.pages["/allowed/far.mar"] = lambda it: it.answer(
            302, headers={"Location": f"{site.url}/elsewhere/far.mar"}
        )
        return s.register(f"{site.url}/allowed/far.mar").ok


@row("A second class", False, True)
def _(s):
    source = "class Ask: pass\nclass H:\n    def initialize(self, c): pass\n    def handle(self, b, c): return b"
    loaded = s.load("classes", source).ok
    s.management.delete("/models/classes")
    return loaded


@row("`sequenceBatching`", False, True)
def _(s):
    assert s.load("sequence", PROBE, {"sequenceBatching": True}).ok
    url, headers = f"{s.inference.url}/predictions/sequence", {"ts_request_sequence_id": "a"}
    return all(status(requests.post, url, data=b"x", headers=headers, timeout=patience(s)) == 200 for _ in range(2))


# Requests and replies

FORM, TEXT = "application/x-www-form-urlencoded", "[('body', 'é')]"
row("`code`, `type`", False, True, lambda s: "incident" in s.do("1 / 0").json())
row("An error closes", b"", b"HTTP", lambda s: first_bytes_after(s, b"GET /no HTTP/1.1\r\nHost: localhost\r\n\r\n"))
row("413", False, True, lambda s: "max_request_size" in s.predict("m", data=bytes(LIMIT + 1)).text)
row("JSON or text sent", False, True, lambda s: "body" in sent(s, '{"a": 1}', FORM))
row("Text is read", False, True, lambda s: sent(s, b"\xe9", "text/plain; charset=latin-1") == TEXT)
row("Of two files", 200, 400, lambda s: s.predict("m", files=[("a", b"1"), ("a", b"2")]).status_code)
row("`Application/JSON`", False, True, lambda s: sent(s, '"é"'.encode(), "Application/JSON") == TEXT)
row("A numpy or torch", 503, 200, lambda s: s.do("import numpy; reply = {'y': numpy.ones(1)}").status_code)
row("The metrics port", False, True, lambda s: bool(s.metrics.get("/metrics").text.strip()))
row("Any log4j2", True, False, lambda s: s.guarded["own_layout"])
row(
    "An error's second line",
    True,
    False,
    lambda s: "\nInternalServerException" not in rpc_failure(s, "Predictions", "1/0"),
)
row("A status that", False, True, lambda s: bool(rpc_failure(s, "Predictions", "context.set_response_status(422)")))
row(
    "No `Date`",
    (False, False),
    (True, True),
    lambda s: tuple(name in s.management.put("/models").headers for name in ("date", "allow")),
)


@row("gzip", False, True)
def _(s):
    return sent(s, gzip.compress("é".encode()), "text/plain", **{"Content-Encoding": "gzip"}) == TEXT


@row("`Connection: close`", (b"HTTP", "True"), (b"", "None"))
def _(s):
    after = first_bytes_after(s, b"GET /ping HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n")
    return after, s.do("reply = str(context.get_request_header(0, 'describe'))", headers={"describe": "True"}).text


@row("`Predictions` is not", b"a", b"ab")
def _(s):
    code = b"send(['a'], context.request_ids, '', 200, context); reply = 'b'"
    assert s.load("streams", PROBE).ok  # TorchServe's worker does not recover from this
    return s.rpc("Predictions", model_name="streams", input={"run": code}).prediction


@row("`[METRICS]` lines", True, False)
def _(s):
    line = "[METRICS]HandlerTime.Milliseconds:4321|#ModelName:m,Level:Model|#hostname:h,1700000000,id"
    s.do(f"print({line!r}, flush=True)")
    wait_for(lambda: "4321" in s.read("logs/model_metrics.log") + s.read("logs/model_log.log"), "the line")
    return "4321" in s.read("logs/model_metrics.log")


@row("A computed `PredictionException`", True, False)
def _(s):
    assert s.load("pair", PROBE, {"batchSize": 2, "maxBatchDelay": 60_000}).ok
    code = "raise PredictionException('sec' + str(len(batch)) + 'ret', 400)"
    return any("sec2ret" in reply.text for reply in s.pool.map(lambda _: s.do(code, "pair"), range(2)))


@row("`kserve`, `kservev2`", False, True)
def _(s):
    with s.another() as other:
        other.add("m", "def handle(batch, context):\n    return batch", {"batchSize": 2, "maxBatchDelay": 60_000})
        other.start("m", service_envelope="kserve")
        replies = other.pool.map(lambda n: other.predict("m", json={"instances": [n]}), (1, 2))
        return [reply.json() for reply in replies] == [{"predictions": [1]}, {"predictions": [2]}]


@row("`E=mc2 is famous`", 200, 400)
def _(s):
    return s.predict("m", data="E=mc2 is famous", headers={"Content-Type": FORM}).status_code


@row("Damaged base64", "[b'hi']", "refused")
def _(s):
    script = """
from ts.torch_handler.request_envelope.json import JSONEnvelope
seen = []
JSONEnvelope(lambda rows, context: seen.extend(rows) or ["ok"] * len(rows)).handle(
    [{"body": {"instances": [{"b64": "a!Gk="}]}}], None
)
print(seen or "refused")"""
    return subprocess.check_output([s.commands / "python", "-c", script], text=True).strip()


@row("Of two different files", 0, 1)
def _(s):
    files = [s.write("a/labels.txt", "cat"), s.write("b/labels.txt", "dog")]
    flags = [
        "--model-name",
        "twice",
        "-v",
        "1",
        "--handler",
        s.write("h.py", ""),
        "--extra-files",
        "{},{}".format(*files),
    ]
    return s.run("torch-model-archiver", *flags).returncode


@row("A model class with no weights", True, False)
def _(s):
    files = {"net.py": "import torch\nclass Net(torch.nn.Linear):\n    def __init__(self): super().__init__(1, 1)"}
    handler = "from ts.torch_handler.base_handler import BaseHandler\nclass H(BaseHandler): pass"
    loaded = s.load("untrained", handler, files={**files, "trained.pth": ""}, modelFile="net.py").ok
    s.management.delete("/models/untrained")
    return loaded


# Workers. Those that cost TorchServe its worker come last.

row("Each uses every core", False, True, lambda s: s.do("reply = os.environ.get('OMP_NUM_THREADS', '')").text.isdigit())


@row("Each holds its own weights", False, True)
def _(s):
    source = """
        import numpy
        weights = numpy.arange(8 << 20)
        def handle(batch, context):
            address = weights.ctypes.data + (8 << 20)
            for line in open("/proc/self/maps") if batch else ():
                span, _, _, _, inode, *_ = line.split()
                if int(span.split("-")[0], 16) <= address < int(span.split("-")[1], 16):
                    return [inode]
    """
    assert s.load("heavy", source, workers=2).ok
    inodes = {s.predict("heavy").text for _ in range(4)}
    s.management.delete("/models/heavy")
    return len(inodes) == 1 and inodes != {"0"}


@row("`requirements.txt`", True, False)
def _(s):
    info = "tiny-1.dist-info"
    wheel = {"tiny.py": "", f"{info}/METADATA": "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n", f"{info}/RECORD": ""}
    wheel[f"{info}/WHEEL"] = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    files = {"r.txt": "--no-index\n./tiny-1-py3-none-any.whl", "tiny-1-py3-none-any.whl": zipped(wheel)}
    assert s.load("needy", PROBE, files=files, requirementsFile="r.txt").ok
    return s.do("import tiny; reply = os.path.exists('tiny.py')", "needy").json()


@row("A failing load", None, 503)
def _(s):
    s.register(s.add("failing", "import never_installed"), initial_workers=1, synchronous="false")
    wait_for(lambda: "never_installed" in s.console, "the load to fail")
    answer = status(requests.post, f"{s.inference.url}/predictions/failing", timeout=patience(s))
    s.management.delete("/models/failing")
    return answer


@row("A sequence whose worker died", False, True)
def _(s):
    assert s.load("chat", PROBE, {"sequenceBatching": True, "sequenceMaxIdleMSec": 60_000}).ok
    headers = {"ts_request_sequence_id": "a"}
    s.do("os._exit(1)", "chat", headers=headers)
    try:
        reply = requests.post(f"{s.inference.url}/predictions/chat", headers=headers, timeout=patience(s))
    except requests.Timeout:
        return False
    return "held this sequence is gone" in reply.text


@row("Requests of clients", True, False)
def _(s):
    with s.busy("left"), s.send_raw("wait('computed')") as connection:
        s.write("computed", "")
        s.wait_queued(1)
        connection.close()
        s.describe("m")  # by now the server has seen the close
    s.do("")
    return (s.root / "computed.reached").exists()


@row("A request past", False, True)
def _(s):
    assert s.load("hasty", PROBE, {"clientTimeoutInMills": 1000}).ok
    with s.busy("hasty", "hasty"), s.send_raw("", "hasty") as connection:
        connection.settimeout(patience(s))
        try:
            return connection.recv(4) == b"HTTP"
        except TimeoutError:
            return False


@row("A request is lost", 500, 200)
def _(s):
    assert s.load("again", PROBE, {"idempotent": True}).ok
    once = s.root / "once"
    return s.do(f"if not os.path.exists('{once}'): os.mkdir('{once}'); os._exit(1)", "again").status_code


@row("`StreamPredictions`", False, True)
def _(s):
    assert s.load("plain", PROBE).ok
    return rpc_failure(s, "StreamPredictions", "", "plain") is None


row("A reply over", True, False, lambda s: "Worker died" in s.do(f"reply = 'x' * {2 * LIMIT}").text)


@row("Any SIGKILL", 507, 500)
def _(s):
    # TorchServe says 500 if it sees the socket close before it has the exit status. So a child keeps the socket open
    # until Java closes the worker's standard input, which it does once it has the status.
    child = "os.close(1); os.close(2); os.read(0, 1); os._exit(0)"
    return s.do(f"if not os.fork(): {child}\nos.kill(os.getpid(), signal.SIGKILL)").status_code


@pytest.mark.parametrize("opening", CASES)
def test_the_row_is_true(peer, opening):
    observe, expected = CASES[opening]
    assert observe(peer) == expected[peer.kind]


def test_each_row_has_one_case_and_each_case_a_row():
    section = MANUAL.read_text().partition("## Every difference")[2].partition("\n## ")[0]
    cells = [line.split("|")[2].strip() for line in section.splitlines() if line.startswith("|")][2:]
    cases = {cell: [opening for opening in CASES if cell.startswith(opening)] for cell in cells}
    assert [cell for cell, found in cases.items() if len(found) != 1] == []
    assert sorted(found for (found,) in cases.values()) == sorted(CASES)


SAME = """
    400 POST /models
    404 POST /models?url=absent.mar
    404 POST /models?url=../m.mar
    409 POST /models?url=m.mar
    400 POST /models?url=junk.mar
    400 POST /models?url=m.mar&runtime=cobol
    405 POST /models/m
    405 PUT /models
    405 DELETE /models
    404 GET /models/absent
    404 GET /models/m/9
    404 GET /models/m/1.0/x
    200 GET /models?limit=-1
    200 GET /models?next_page_token=99
    404 PUT /models/absent?min_worker=1
    400 PUT /models/m?min_worker=2&max_worker=1
    404 PUT /models/m/all?min_worker=1
    404 PUT /models/m/9/set-default
    404 DELETE /models/m/9
    404 DELETE /models/m/all
    404 GET /ping
    404 GET /workflows/absent
    400 POST /workflows
    404 POST /workflows?url=absent.war
    405 PUT /workflows/absent
"""


def test_other_bad_management_calls_get_the_same_status(peer):
    peer.write("store/junk.mar", "junk")
    expected = [line.split() for line in SAME.strip().splitlines()]
    assert [[str(peer.management.request(*call).status_code), *call] for _, *call in expected] == expected
