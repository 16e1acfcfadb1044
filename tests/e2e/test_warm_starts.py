"""Workers fork from a template that has imported their libraries, and no handler can tell."""

import json
import os
import re
import signal
import textwrap

import psutil
import pytest
from harness import wait_for

from support.server import Stoker

LIBRARIES = {
    "plain": "",
    "second": "import os\nMODE = os.environ.get('MODE')",
    "native_mode": "import ctypes\nget = ctypes.CDLL(None).getenv\nMODE = 'x' if get(b'MODE') else None",
    "patcher": "import plain\nplain.PATCHED = True",
    "settable": "LEVEL = 0\ndef configure(level):\n    global LEVEL\n    LEVEL = level",
    "copier": "import settable, string\nLEVEL, DIGITS = settable.LEVEL, string.digits",
    "optional": "try:\n    import plugin\nexcept ImportError:\n    plugin = None",
    "threaded": "import threading\nthreading.Thread(target=threading.Event().wait, name='beat', daemon=True).start()",
    "native": "import _thread, time\n_thread.start_new_thread(time.sleep, (9999,))",
    "connected": "import socket\nends = socket.socketpair()",
    "named": "import uuid\nID = uuid.uuid4().hex",
    "drawn": "import random\nID = random.random()",
    "generator": "import random\nrng = random.Random()",
    "numbered": "import os\nID = os.getpid()",
    "placed": "import os\nID = os.path.abspath('weights')",
    "fork_shy": "import os\nos.register_at_fork(after_in_child=lambda: globals().update(FORKED=True))\nFORKED = False",
    "finalizing": "import os, weakref\nweakref.finalize(os, os.mkdir, os.environ['GATE'] + '.library')",
    "edited": "VERSION = 1",
    "parsing": "import configparser\nFOUND = configparser.ConfigParser().read('own.ini') == ['own.ini']",
    "looking": "import pathlib\nFOUND = pathlib.Path('own.ini').exists()",
    "keeping": "import os\nclass Kept:\n    stat = os.stat\nWORKS = Kept().stat(0) and os.stat in os.supports_fd",
    "mapped": "import mmap\nPAGE = mmap.mmap(-1, 1)\ndef count():\n    PAGE[0] += 1\n    return PAGE[0]",
    "timed": "import socket\nTIMEOUT = socket.getdefaulttimeout()",
    "sized": "import os\nCPUS = len(os.sched_getaffinity(0))",
    "gated": "import os, time\nopen(os.environ['GATE'] + '.reached', 'w').close()\n"
    "while not os.path.exists(os.environ['GATE']):\n    time.sleep(0.01)",
}
NATIVE_MODE = "sys.modules['native_mode'].MODE"
COUNTED = "\nimport builtins\nwith builtins.open({log!r}, 'a') as log:\n    log.write(__name__ + '\\n')\n"


def handler(top, answer="None", load="pass"):
    return (
        f"{top}\n\nclass Handler:\n    def initialize(self, context):\n{textwrap.indent(load, ' ' * 8)}\n\n"
        f"    def handle(self, batch, context):\n        import os, sys\n        return [{{'it': {answer}}}]\n"
    )


@pytest.fixture(scope="module")
def server():
    with Stoker() as server:
        for name, source in LIBRARIES.items():
            server.write(f"lib/{name}.py", source + COUNTED.format(log=str(server.root / "imports")))
        server.env |= {"PYTHONPATH": str(server.root / "lib"), "OMP_NUM_THREADS": "1"}
        server.env["GATE"] = str(server.root / "gate")
        server.start()
        yield server
        assert "bug in Stoker" not in server.console


@pytest.fixture
def load(server):
    def load(source, name="m", workers=2, files=None, **config):
        reply = server.load(name, source, config, files, workers=workers)
        assert reply.ok, reply.text
        return [server.predict(name, json={}).json()["it"] for _ in range(workers)]

    server.write("imports", "")
    yield load
    for name in server.names():
        server.management.delete(f"/models/{name}")
    wait_for(lambda: not [each for each in server.children() if each.status() != psutil.STATUS_ZOMBIE], "no process")


def warmth(server, name="m"):
    return [worker["warmStart"] for worker in server.describe(name)["workers"]]


def note(server, name="m"):
    return server.describe(name).get("warmStartNote", "")


def replace_every_worker(server, name="m", how=signal.SIGKILL):
    old = server.pids(name)
    for pid in old:
        os.kill(pid, how)
    wait_for(lambda: len(now := server.pids(name)) == len(old) and not set(now) & set(old), "new workers")


def test_one_import_serves_first_loads_other_models_scaling_replacements_and_waking(server, load):
    source = handler("import plain", "self.loaded_in == os.getpid()", "import os\nself.loaded_in = os.getpid()")
    assert load(source) == [True, True]
    assert load(source, "other", 1, idleUnloadSeconds=1) == [True]
    assert server.management.put("/models/m", params={"min_worker": 3, "synchronous": "true"}).ok
    replace_every_worker(server)
    wait_for(lambda: server.describe("other")["state"] == "idle" and not warmth(server, "other"), "it to unload")
    assert server.predict("other", json={}).ok
    assert (warmth(server), note(server), server.read("imports")) == ([True] * 3, "", "plain\n")


def test_a_replacement_is_still_warm_after_scaling_down_has_freed_cpus(fresh):
    fresh.write("lib/plain.py", LIBRARIES["plain"] + COUNTED.format(log=str(fresh.root / "imports")))
    fresh.env |= {"PYTHONPATH": str(fresh.root / "lib"), "OMP_NUM_THREADS": ""}
    fresh.start()
    assert fresh.load("m", handler("import plain"), {"minWorkers": 2, "maxWorkers": 2}, workers=2).ok
    assert fresh.management.put("/models/m", params={"min_worker": 1, "synchronous": "true"}).ok
    wait_for(lambda: len(fresh.pids("m")) == 1, "one worker")
    replace_every_worker(fresh)
    assert fresh.predict("m", json={}).ok
    assert (warmth(fresh), fresh.read("imports")) == ([True], "plain\n")


def test_a_library_that_is_imported_in_initialize_is_warm_from_the_second_worker_on(server, load):
    load(handler("", load="import plain"))
    assert warmth(server) == [False, True]
    replace_every_worker(server)
    assert (warmth(server), server.read("imports")) == ([True, True], "plain\n" * 2)


def test_a_worker_that_exits_runs_its_own_finalizers_and_not_its_templates(server, load):
    own = "weakref.finalize(os, os.mkdir, os.environ['GATE'] + '.own')"
    load(handler("import os, weakref, finalizing", load=own), workers=1)
    (pid,) = server.pids("m")
    assert warmth(server) == [True] and server.management.delete("/models/m").ok
    wait_for(lambda: not psutil.pid_exists(pid), "the worker to end")
    assert (server.root / "gate.own").exists() and not (server.root / "gate.library").exists()


def test_a_worker_that_waits_for_its_template_is_listed(fresh):
    first, gate = fresh.root / "first", fresh.root / "gate"
    is_held = f"os.access({str(first)!r}, 0) and not os.access({str(gate)!r}, 0)"
    fresh.write("lib/slow.py", f"import os, time\nwhile {is_held}:\n    time.sleep(0.01)")
    fresh.env["PYTHONPATH"] = str(fresh.root / "lib")
    archive = fresh.add("m", handler("", load=f"import slow\nopen({str(first)!r}, 'w').close()"))
    fresh.start()
    assert fresh.register(archive, initial_workers=2, synchronous="false").ok
    wait_for(lambda: fresh.pids("m"), "the first worker")
    assert [worker["pid"] for worker in fresh.describe("m")["workers"]] == [*fresh.pids("m"), None]
    gate.touch()
    wait_for(lambda: len(fresh.pids("m")) == 2, "the second worker")


def test_warm_start_can_be_turned_off_and_a_handler_without_libraries_gets_no_template(server, load):
    load(handler("import json"), "bare")
    assert (warmth(server, "bare"), note(server, "bare")) == ([False] * 2, "The handler imports no library.")
    load(handler("import plain"), warmStart=False)
    assert (warmth(server), note(server), len(server.children())) == ([False] * 2, "warm_start is off.", 4)


@pytest.mark.parametrize(
    "top, load_code, answer, expected",
    [
        ("import os\nos.environ['MODE'] = 'x'\nimport second", "pass", "second.MODE", "x"),
        ("import plain, os\nos.environ['MODE'] = 'x'\nimport second", "pass", "second.MODE", "x"),
        ("import os", "os.putenv('MODE', 'x')\nimport native_mode\nos.unsetenv('MODE')", NATIVE_MODE, "x"),
        ("import own\nimport second", "pass", "second.MODE", "own"),
        ("import sys\nsys.path.insert(0, 'vendored')\nimport second", "pass", "second.MODE", "vendored"),
        ("import settable\nsettable.configure(3)\nimport copier", "pass", "copier.LEVEL", 3),
        ("import string\nstring.digits = '01'\nimport copier", "pass", "copier.DIGITS", "01"),
        ("import optional", "pass", "optional.plugin.NAME", "mine"),
        ("import parsing", "pass", "parsing.FOUND", True),
        ("import looking", "pass", "looking.FOUND", True),
        ("import mapped", "pass", "mapped.count()", 1),
        ("import socket\nsocket.setdefaulttimeout(3)\nimport timed", "pass", "timed.TIMEOUT", 3),
        pytest.param(
            *(
                "import os\nos.sched_setaffinity(0, [min(os.sched_getaffinity(0))])\nimport sized",
                "pass",
                "sized.CPUS",
                1,
            ),
            marks=pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="there is only one CPU"),
        ),
    ],
)
def test_what_a_handler_does_before_an_import_takes_effect(server, load, top, load_code, answer, expected):
    load(handler("import plain, second, copier, optional"), "neighbour", 1)
    files = {"own.py": "import os\nos.environ['MODE'] = 'own'", "vendored/second.py": "MODE = 'vendored'"}
    files |= {"plugin.py": "NAME = 'mine'", "own.ini": ""}
    assert load(handler(top, answer, load_code), workers=3, files=files) == [expected] * 3
    assert note(server)


def test_a_variable_that_only_later_loads_set_takes_effect_too(server, load):
    flag = server.root / "flag"
    code = f"import os\nif os.path.exists({str(flag)!r}):\n    os.environ['MODE'] = 'late'\nimport second"
    assert load(handler("", "sys.modules['second'].MODE", code)) == [None, None]
    flag.touch()
    replace_every_worker(server)
    assert [server.predict("m", json={}).json()["it"] for _ in range(2)] == ["late"] * 2
    assert "changes MODE in some loads" in note(server)


def test_one_models_modules_and_patches_never_reach_another(server, load):
    seen = "[hasattr(plain, 'PATCHED'), hasattr(plain, 'MINE'), 'patcher' in sys.modules, 'helper' in sys.modules]"
    first = handler("import plain, patcher, helper\nplain.MINE = 1", seen)
    assert load(first, "first", files={"helper.py": ""}) == [[True] * 4] * 2
    assert load(handler("import plain", seen)) == [[False] * 4] * 2
    assert warmth(server, "first") == warmth(server) == [True, True]


@pytest.mark.parametrize(
    "library, value, reason",
    [
        ("threaded", "os.getpid()", 'runs a thread, "beat"'),
        ("native", "os.getpid()", "runs a native thread"),
        ("connected", "os.fstat(connected.ends[0].fileno()).st_ino", "holds a socket open"),
        ("named", "named.ID", "random numbers"),
        ("drawn", "drawn.ID", "random numbers"),
        ("generator", "generator.rng.random()", "random numbers"),
        ("numbered", "numbered.ID", "notes its process id"),
        ("placed", "[placed.ID == os.path.abspath('weights') or 1 / 0, os.getpid()]", "reads the working folder"),
    ],
)
def test_an_import_that_leaves_something_behind_stays_out(server, load, library, value, reason):
    one, other = load(handler(f"import plain, {library}", value))
    assert one != other
    assert note(server).startswith(f"{library} is not imported in advance") and reason in note(server)
    assert warmth(server) == [True, True]  # from the template of what came before it


def test_a_library_can_keep_a_function_that_was_watched_during_its_import(server, load):
    assert (load(handler("import keeping", "keeping.WORKS")), warmth(server)) == ([True] * 2, [True] * 2)


def test_an_import_that_hangs_holds_up_no_model_that_only_begins_alike(server, load):
    stuck = server.add("stuck", handler("import plain, gated"))
    assert server.register(stuck, initial_workers=1, synchronous="false").ok
    wait_for((server.root / "gate.reached").exists, "the import to hang")
    load(handler("import plain, second"))
    assert (warmth(server), server.pids("stuck")) == ([True, True], [])
    server.write("gate", "")
    wait_for(lambda: server.pids("stuck"), "the other to load")


def test_a_library_that_does_not_fit_is_counted_as_its_models_memory(fresh):
    fresh.write("lib/huge.py", "import time\nHELD = [b'x' * (1 << 20) for _ in range(900) if not time.sleep(0.002)]")
    fresh.env["PYTHONPATH"] = str(fresh.root / "lib")
    fresh.start(memory_limit="300MB")
    cause = fresh.load("m", handler("import huge")).json()["cause"]
    assert int(re.search(r"does not fit.*it had reached (\d+) MB", cause)[1]) > 100


def test_a_warm_start_that_fails_is_followed_by_a_cold_one(server, load):
    load(handler("import fork_shy", load="assert not fork_shy.FORKED"))
    assert warmth(server) == [False, False]
    assert note(server) == "A warm start failed (AssertionError) where a cold one worked."
    assert server.describe("m")["incidents"] == []


def test_a_warm_attempt_counts_among_the_three_after_which_a_model_has_failed(server, tmp_path):
    failing = handler("import plain", load=f"open({str(tmp_path / 'loads')!r}, 'a').write('x')\nraise ValueError")
    assert server.management.post("/models", params={"url": server.add("failing", failing), "initial_workers": 0}).ok
    server.management.put("/models/failing", params={"min_worker": 1})
    wait_for(lambda: server.describe("failing")["state"] == "failed", "the model to fail")
    server.management.delete("/models/failing")
    assert (tmp_path / "loads").read_text() == "xxx" and "is tried cold" in server.console


def test_a_library_that_has_been_edited_is_imported_again(server, load):
    assert load(handler("import edited", "edited.VERSION"), workers=1) == [1]
    server.write("lib/edited.py", "VERSION = 22")
    replace_every_worker(server)
    assert (server.predict("m", json={}).json()["it"], warmth(server)) == (22, [True])


def test_workers_outlive_their_template_and_a_crash_is_still_told_in_full(server, load):
    load(handler("import plain", "__import__('ctypes').string_at(0) if batch[0]['body'] else os.getppid()"), workers=1)
    (template,) = [each for each in server.children() if each.pid not in server.pids("m")]
    template.kill()
    assert server.predict("m", json={}).json()["it"] == server.front().pid
    assert server.predict("m", json={"crash": 1}).status_code == 500
    evidence = server.incidents("m")[0]["evidence"]
    assert evidence["signal"] == "SIGSEGV" and "string_at(0)" in evidence["stack"][0]["source"]
    assert server.predict("m", json={}).ok and warmth(server) == [True]


def test_a_forked_helper_of_a_warm_worker_ends_with_its_model(server, load):
    code = "import os, time\nif not (pid := os.fork()):\n    os.setsid()\n    time.sleep(300)\nself.helper = pid"
    (helper,) = load(handler("import plain", "self.helper", code), workers=1)
    assert server.management.delete("/models/m").ok
    wait_for(lambda: not psutil.pid_exists(helper), "the helper to end")


def test_a_preloaded_model_is_loaded_in_a_fork_of_the_same_template(server, load):
    load(handler("import plain"), "other", 1)
    one, other = load(handler("import plain", "self.pid", "import os\nself.pid = os.getpid()"), preloadModel=True)
    assert (one, server.read("imports")) == (other, "plain\n")


REAL = {
    "numpy": ("import numpy", "numpy.linalg.inv(numpy.eye(200) * 2).sum()", "numpy.random.random()"),
    "torch": (
        "import torch",
        "[(torch.ones(300, 300) @ torch.ones(300, 300)).sum().item(), torch.get_num_threads()]",
        "torch.rand(1).item()",
    ),
    "transformers": (
        "import torch\nfrom transformers import AutoModel, BertConfig\n"
        "TINY = {'hidden_size': 8, 'num_hidden_layers': 1, 'num_attention_heads': 2, 'intermediate_size': 8}",
        "(torch.manual_seed(0) and AutoModel.from_config(BertConfig(**TINY)).eval())"
        "(torch.ones(1, 4, dtype=int)).last_hidden_state.tolist()",
        "torch.initial_seed()",
    ),
    "sklearn": (
        "from sklearn.cluster import KMeans\nfrom sklearn.utils import shuffle",
        "KMeans(2, random_state=0).fit([[0], [1], [9]] * 400).cluster_centers_.tolist()",
        "shuffle(list(range(50)))",
    ),
    "pydantic": (
        "import pydantic",
        "pydantic.create_model('A', n=(int, pydantic.Field(gt=0))).model_validate_json('{\"n\": 1}').model_dump()",
        "os.getpid()",
    ),
    "onnxruntime": (
        "import onnxruntime\nfrom onnxruntime.datasets import get_example",
        "onnxruntime.InferenceSession(get_example('sigmoid.onnx')).run(None, {'x': [[[0.5] * 5] * 4] * 3})[0].tolist()",
        "os.getpid()",
    ),
}
LOOKS = """
    {imports}
    import json, logging, multiprocessing, os, random, signal, sys, threading, warnings

    def handle(batch, context):
        global own, work
        if batch is None:
            own, work = [{own}, random.random(), multiprocessing.current_process().authkey.hex()], {work}
            return None
        here = lambda text: text.replace(context.system_properties["model_dir"], "HERE")
        same = {{
            "work": work,
            "variables": {{k: here(v) for k, v in os.environ.items() if k != "STOKER_MODEL_RUN"}},
            "path": [here(each) for each in sys.path],
            "place": [here(os.getcwd()), sys.argv, os.getppid(), os.getsid(0) == os.getpid(), os.umask(0o22)],
            "descriptors": len(os.listdir("/proc/self/fd")),
            "threads": sorted(each.name for each in threading.enumerate()),
            "signals": [callable(signal.getsignal(number)) for number in range(1, 32)],
            "warnings": sorted(str(each[::2]) for each in warnings.filters),
            "logging": [logging.root.level, len(logging.root.handlers)],
            "hooks": [type(each).__name__ for each in sys.meta_path],
        }}
        return [{{"it": {{"same": same, "own": json.dumps(own)}}}}]
"""


@pytest.mark.parametrize("library", REAL)
def test_a_handler_of_a_real_library_cannot_tell_warm_from_cold(fresh, library):
    imports, work, own = REAL[library]
    source = textwrap.dedent(LOOKS).format(imports=imports, work=work, own=own)
    fresh.env["OMP_NUM_THREADS"] = "2"  # so that the libraries' thread pools take part
    fresh.start()
    assert fresh.load("cold", source, {"warmStart": False}).ok and fresh.load("warm", source, workers=2).ok
    answers = [fresh.predict(name, json={}).json()["it"] for name in ("cold", "warm", "warm")]
    assert (warmth(fresh, "warm"), note(fresh, "warm")) == ([True, True], "")
    assert answers[0]["same"] == answers[1]["same"] == answers[2]["same"]
    assert all(one != other for one, other in zip(*(json.loads(each["own"]) for each in answers[1:]), strict=True))
