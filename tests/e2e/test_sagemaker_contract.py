"""`stoker serve --sagemaker`, with no toolkit."""

import io
import operator
import resource
import subprocess
import sys
import tarfile
import zipfile
from contextlib import ExitStack

import numpy
import psutil
import pytest
from harness import listening, together, tool, wait_for

from drills.cgroup import oom_kills
from support.cgroups import cgroup_or_skip
from support.server import Stoker

SCRIPT = """
import pathlib

def model_fn(model_dir):
    return int(pathlib.Path(model_dir, "factor.txt").read_text())

def predict_fn(data, model, context):
    if isinstance(data, dict):
        return data["a secret"]
    context.set_response_header(0, "X-Seen", context.get_request_header(0, "X-Mine") or "")
    return data * model
"""


def write_model(server, script, folder="ml/model", file="code/inference.py"):
    (server.root / folder / file).parent.mkdir(parents=True, exist_ok=True)
    server.write(f"{folder}/{file}", script)
    server.write(f"{folder}/factor.txt", "3")
    return server.root / folder


def start(server, *args, wrapper=(), **variables):
    variables = {"BASE_DIR": server.root / "ml", "BIND_TO_PORT": server.inference.port, **variables}
    server.env.update({f"SAGEMAKER_{name}": str(value) for name, value in variables.items()})
    command = [*wrapper, tool("stoker"), "serve", "--sagemaker", "--host", "127.0.0.1", *map(str, args), "serve"]
    with open(server.root / "console.txt", "ab") as out:
        server.process = subprocess.Popen(
            command, cwd=server.root, env=server.env, stdout=out, stderr=out, start_new_session=True
        )
    wait_for(lambda: server.process.poll() is not None or listening(server.inference.port), "the server to listen")
    assert server.process.poll() is None, server.console
    wait_for(lambda: server.inference.get("/ping").status_code != 503, "the model to load")


def invoke(server, body, content_type="application/json", path="/invocations", **headers):
    return server.inference.post(path, data=body, headers={"Content-Type": content_type, **headers})


@pytest.fixture(scope="module")
def endpoint():
    with Stoker() as server:
        write_model(server, SCRIPT)
        start(server, MODEL_SERVER_WORKERS=2, MAX_PAYLOAD_IN_MB=8)
        yield server


def test_json_csv_and_npy_work_in_both_directions(endpoint):
    reply = invoke(endpoint, "[[1, 2]]", "application/json; charset=utf-8", **{"X-Mine": "m"})
    assert (reply.json(), reply.headers["Content-Type"], reply.headers["X-Seen"]) == ([[3, 6]], "application/json", "m")
    reply = invoke(endpoint, "1,2\r\n3,4\r\n", "text/csv", Accept="image/png, application/json;q=0.2, text/*")
    assert (reply.text, reply.headers["Content-Type"]) == ("3,6\n9,12\n", "text/csv")
    numpy.save(file := io.BytesIO(), numpy.array([1.5], "float32"))
    reply = invoke(endpoint, file.getvalue(), "application/x-npy", Accept="application/x-npy")
    array = numpy.load(io.BytesIO(reply.content))
    assert (array.tolist(), array.dtype) == ([4.5], "float32")


def test_csv_text_is_read_in_its_charset_and_stays_text(endpoint):
    reply = invoke(endpoint, "小猫,02134\nNan,94107\n".encode("gbk"), "text/csv; charset=gbk")
    assert reply.json() == [["小猫", "02134"], ["Nan", "94107"]] * 3


def test_what_the_client_got_wrong_is_named_and_is_no_incident(endpoint):
    numpy.save(pickled := io.BytesIO(), numpy.array([{}]))
    for reply, status, words in (
        (invoke(endpoint, "x", "image/png"), 415, "image/png"),
        (invoke(endpoint, "a=1", "application/x-www-form-urlencoded"), 415, "not as a form"),
        (invoke(endpoint, "1,2", "text/csv; charset=unheard-of"), 415, "is not supported"),
        (invoke(endpoint, "é", "text/csv; charset=us-ascii"), 400, "not valid text/csv"),
        (invoke(endpoint, "[1]", Accept="image/png"), 406, "image/png"),
        (invoke(endpoint, "[[[1]]]", Accept="text/csv"), 406, "cannot be written as text/csv"),
        (invoke(endpoint, "[1"), 400, "not valid application/json"),
        (invoke(endpoint, b"\xff", "text/csv"), 400, "not valid text/csv"),
        (invoke(endpoint, "5,1;3,5\n", "text/csv"), 400, "numbers between semicolons"),
        (invoke(endpoint, "1,2", "application/x-www-form-urlencoded"), 400, "not valid application/json"),
        (invoke(endpoint, pickled.getvalue(), "application/x-npy"), 400, "not valid application/x-npy"),
    ):
        assert reply.status_code == status and words in reply.json()["message"]
        assert "incident" not in reply.json()


def test_a_scripts_exception_is_for_stoker_why_and_not_for_the_port(endpoint):
    reply = invoke(endpoint, "{}")
    assert reply.status_code == 503 and "a secret" not in reply.text
    told = endpoint.run("stoker", "why", reply.json()["incident"]).stdout
    assert "a secret" in told and "code/inference.py" in told


def test_there_is_one_port_and_no_management_on_it(endpoint):
    ports = [each.laddr.port for each in psutil.Process(endpoint.process.pid).net_connections() if not each.raddr]
    assert ports == [endpoint.inference.port]
    for method, path in (("POST", "/models?url=x"), ("PUT", "/models/model"), ("DELETE", "/models/model")):
        assert endpoint.inference.request(method, path).status_code == 404
    assert endpoint.inference.get("/incidents").status_code == 404


def test_execution_parameters_follow_the_variables(endpoint):
    expected = {"MaxConcurrentTransforms": 2, "BatchStrategy": "MULTI_RECORD", "MaxPayloadInMB": 8}
    assert endpoint.inference.get("/execution-parameters").json() == expected


def test_in_a_batch_each_request_has_its_own_headers_and_its_own_refusal(fresh):
    write_model(fresh, SCRIPT)
    start(fresh, "--batch-size", 3, "--set", "default_max_batch_delay=100000")
    calls = [("[1]", "a"), ("[", "b"), ("[2]", "c")]
    replies = together(*(lambda call=call: invoke(fresh, call[0], **{"X-Mine": call[1]}) for call in calls))
    assert [(reply.status_code, reply.headers.get("X-Seen")) for reply in replies] == [
        (200, "a"),
        (400, None),
        (200, "c"),
    ]


def test_an_archive_brings_its_program_and_its_requirements(fresh):
    script = """
import extra

def model_fn(model_dir):
    return extra.WORD

def transform_fn(model, body, content_type, accept):
    return f"{model} {body!r} {content_type} {accept}", "text/plain"
"""
    folder = write_model(fresh, script, "packed", "code/main.py")
    wheel = fresh.root / "extra-1.0-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("extra.py", "WORD = 'installed'")
        archive.writestr("extra-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: extra\nVersion: 1.0\n")
        archive.writestr("extra-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr("extra-1.0.dist-info/RECORD", "")
    fresh.write("packed/code/requirements.txt", f"--no-index\n{wheel}\n")
    with tarfile.open(fresh.root / "model.tar.gz", "w:gz") as archive:
        archive.add(folder, ".")
    start(fresh, "model.tar.gz", PROGRAM="main.py", DEFAULT_INVOCATIONS_ACCEPT="a/b")
    reply = invoke(fresh, "1,2", "text/csv")
    assert (reply.text, reply.headers["Content-Type"]) == ("installed '1,2' text/csv a/b", "text/plain")


def test_a_script_named_as_the_target_reads_and_writes_for_itself(fresh):
    script = (
        SCRIPT + "\ndef input_fn(body, kind): return len(body)\ndef output_fn(result, accept): return f'<{result}>'"
    )
    start(fresh, write_model(fresh, script, "mine", "code/mine.py") / "code/mine.py")
    reply = invoke(fresh, b"\xff\0", "image/png", Accept="text/html")
    assert (reply.text, reply.headers["Content-Type"]) == ("<6>", "text/html")


def test_a_torchscript_file_needs_no_script(fresh):
    (folder := fresh.root / "ml/model").mkdir(parents=True)
    save = "import torch; torch.jit.script(torch.nn.PReLU(init=0.5)).save('model.pt')"
    subprocess.run([sys.executable, "-c", save], cwd=folder, check=True)
    start(fresh)
    assert invoke(fresh, "[-2, 4]").json() == [-1, 4]


def test_a_script_without_model_fn_fails_ping_and_says_so(fresh):
    write_model(fresh, "")
    start(fresh)
    assert fresh.inference.get("/ping").status_code == 500
    assert "inference.py has no model_fn" in fresh.run("stoker", "why").stdout


@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [("MODEL_SERVER_WORKERS", "many", "SAGEMAKER_MODEL_SERVER_WORKERS is 'many'"), ("BASE_DIR", "no", "at no/model")],
)
def test_a_bad_variable_stops_the_start(fresh, variable, value, words):
    fresh.env[f"SAGEMAKER_{variable}"] = value
    done = fresh.run("stoker", "serve", "--sagemaker", "--host", "127.0.0.1", "--port", fresh.inference.port)
    assert done.returncode == 1 and words in done.stdout and "Traceback" not in done.stdout


SMALL_MODEL = """
def model_fn(model_dir):
    return model_dir.split("/")[-2], b"w" * (30 << 20)

def transform_fn(model, body, content_type, accept):
    return model[0]
"""


def test_fifty_models_cycle_through_a_memory_limit_that_holds_about_ten():
    with ExitStack() as stack:
        group = stack.enter_context(cgroup_or_skip(500))
        server = stack.enter_context(Stoker())
        start(server, wrapper=["sh", "-c", f'echo $$ > {group}/cgroup.procs && exec "$@"', "sh"], MULTI_MODEL="true")
        api, front = server.inference, psutil.Process(server.process.pid)

        def holdings():
            wait_for(lambda: not any(each.raddr for each in front.net_connections()), "our connections to close")
            return set((group / "cgroup.procs").read_text().split()), set(server.tmp.rglob("*")), front.num_fds()

        def load(name):
            folder = write_model(server, SMALL_MODEL, f"ml/models/{name}/model")
            return api.post("/models", json={"model_name": name, "url": str(folder)}, headers={"Connection": "close"})

        assert load("first").ok and load("first").status_code == 409 and api.delete("/models/first").ok
        before, loaded, held = holdings(), [], []
        for name in (f"m{number}" for number in range(50)):
            while (reply := load(name)).status_code == 507:
                held.append(len(loaded))
                assert "detail" not in reply.json() and api.get(f"/models/{name}").status_code == 404
                assert api.delete(f"/models/{loaded.pop(0)}").ok
            assert reply.ok, reply.text
            loaded.append(name)
            assert [invoke(server, "1", path=f"/models/{each}/invoke").text for each in loaded] == loaded
            assert api.get("/ping").ok

        assert min(held) >= 5 and max(held) <= 16, held
        assert all(api.delete(f"/models/{name}").ok for name in loaded)
        assert oom_kills(group) == 0
        # `before` may count a file that the front had open only for a moment.
        wait_for(lambda: all(map(operator.le, holdings(), before)), "processes, files and descriptors to be given back")


def test_a_load_gets_507_when_file_descriptors_run_out(fresh):
    start(fresh, MULTI_MODEL="true")
    front = psutil.Process(fresh.process.pid)
    front.rlimit(resource.RLIMIT_NOFILE, (front.num_fds() + 30,) * 2)
    folder = str(write_model(fresh, SCRIPT, "ml/models/m/model"))
    replies = (fresh.inference.post("/models", json={"model_name": f"m{n}", "url": folder}) for n in range(10))
    refusal = next(reply for reply in replies if not reply.ok)
    assert refusal.status_code == 507, refusal.text
