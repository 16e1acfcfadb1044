"""`stoker serve` as a person at a terminal, or a container runtime, meets it."""

import os
import pty
import re
import select
import shutil
import signal
import socket
import subprocess
import tarfile
import textwrap

import psutil
import pytest
from harness import PATIENCE, free_ports, tool, wait_for

from stoker.system.cpus import usable_cpus
from stoker.system.processes import is_running
from support.server import ECHO

DAEMONISING = """
    import os, subprocess

    def handle(batch, context):
        if batch is None:
            return None
        command = f"sleep {batch[0]['body']} >/dev/null 2>&1 & echo $!"
        return [[os.getpid(), int(subprocess.check_output(command, shell=True, start_new_session=True))]]
"""


def three_ports_in_a_row():
    return free_ports(3)[0]


def scratch_folders(server):
    return list(server.tmp.glob("stoker-*"))


def test_every_kind_of_target_is_served_with_the_flags(fresh):
    fresh.write("script.py", ECHO)
    fresh.write("folder/handler.py", ECHO)
    for name in ("zipped", "tarred", "stored"):
        fresh.add(name)
    (fresh.store / "zipped.mar").rename(fresh.root / "zipped.mar")
    shutil.unpack_archive(fresh.store / "tarred.mar", fresh.root / "unpacked", "zip")
    (fresh.store / "tarred.mar").unlink()
    with tarfile.open(fresh.root / "tarred.tar.gz", "w:gz") as archive:
        archive.add(fresh.root / "unpacked", "tarred")
    fresh.write("config.properties", "job_queue_size=7\n")

    targets = ["script.py", "folder", "zipped.mar", "tarred.tar.gz", "store", "alias=script.py"]
    fresh.serve(*targets, "--workers", 2, "--batch-size", 3)
    assert fresh.names() == ["alias", "folder", "script", "stored", "tarred", "zipped"]
    for name in fresh.names():
        assert fresh.predict(name, json={"to": name}).json() == {"to": name}
        description = fresh.describe(name)
        assert (description["minWorkers"], description["batchSize"]) == (2, 3)
        assert description["jobQueueStatus"]["remainingCapacity"] == 7
    assert fresh.register("stored.mar").status_code == 405
    assert list(fresh.root.rglob("__pycache__")) == []


def test_a_lone_model_gets_a_worker_for_each_cpu_up_to_four(fresh):
    fresh.serve(fresh.write("m.py", ECHO), "--set", "default_workers_per_model=0", "--set", "number_of_gpu=0")
    wait_for(lambda: "Ready. Try:" in fresh.console, "the workers")
    assert len(fresh.pids("m")) == min(usable_cpus(), 4)


def test_a_terminal_shows_progress_and_then_a_curl_line_that_works(fresh):
    waiting = f"import os, time\nwhile not os.path.exists('{fresh.root}/gate'):\n    time.sleep(0.01)\n"
    fresh.write("slow.py", waiting + ECHO)
    port, (ours, theirs), shown = three_ports_in_a_row(), pty.openpty(), bytearray()

    def read_until(pattern):
        while not (found := re.search(pattern, shown.decode(errors="replace"))):
            assert select.select([ours], [], [], PATIENCE)[0], shown
            shown.extend(os.read(ours, 4096))
        return found

    command = [tool("stoker"), "serve", "slow.py", "--port", str(port), "--workers", "2"]
    terminal = {"stdin": theirs, "stdout": theirs, "stderr": theirs, "env": {**fresh.env, "TERM": "xterm"}}
    fresh.process = subprocess.Popen(command, cwd=fresh.root, start_new_session=True, **terminal)
    os.close(theirs)
    with open(ours, "rb"):
        read_until(r"Loading slow \(0 of 2 workers\) \(\d+ s\)")
        assert b"curl" not in shown
        fresh.write("gate", "")
        line = read_until(r"(curl .*)\r\n")[1]
        answer = subprocess.run(line, shell=True, capture_output=True, text=True, env={"PATH": os.environ["PATH"]})
        assert '"text": "Hello"' in answer.stdout
        sockets = psutil.Process(fresh.process.pid).net_connections()
        listening = {each.laddr for each in sockets if each.status == psutil.CONN_LISTEN}
        assert listening == {("127.0.0.1", port + offset) for offset in range(3)}
        fresh.process.send_signal(signal.SIGINT)
        assert fresh.process.wait(PATIENCE) == 0


@pytest.mark.parametrize(
    "arguments, named",
    [
        (["absent.mar"], "absent.mar"),
        (["corrupt.mar"], "corrupt.mar"),
        (["m.py", "--set", "job_queue_size=many"], "job_queue_size"),
        (["m.py", "--set", "job_queue_size"], "KEY=VALUE"),
        (["m.py", "--workers", "0"], "--workers"),
        (["m.py", "--config", "absent.properties"], "absent.properties"),
        ([], "Nothing to serve"),
    ],
)
def test_a_start_that_cannot_work_names_the_cause_and_fails(fresh, arguments, named):
    fresh.write("m.py", ECHO)
    fresh.write("corrupt.mar", "PK, but no more than that")
    done = fresh.run("stoker", "serve", "--port", three_ports_in_a_row(), *arguments)
    assert done.returncode and named in done.stdout and "Traceback" not in done.stdout, done.stdout
    assert scratch_folders(fresh) == []


def test_a_taken_port_is_named(fresh):
    port = three_ports_in_a_row()
    with socket.create_server(("127.0.0.1", port + 1)):
        done = fresh.run("stoker", "serve", fresh.write("m.py", ECHO), "--port", port)
    assert done.returncode and "Traceback" not in done.stdout
    assert str(port + 1) in done.stdout and "management_address" in done.stdout


def test_exit_on_failure_ends_the_server_with_the_cause_as_its_last_lines(fresh):
    broken = fresh.write("m.py", "import not_installed_anywhere\n")
    done = fresh.run("stoker", "serve", broken, "--port", three_ports_in_a_row(), "--set", "exit_on_failure=true")
    assert done.returncode == 1
    assert "not_installed_anywhere" in done.stdout.rpartition("exit_on_failure is set")[2]


@pytest.mark.parametrize("own", [None, "5"])
def test_workers_share_the_cpus_unless_the_user_has_chosen(fresh, own):
    fresh.env = {name: value for name, value in fresh.env.items() if not name.endswith("_NUM_THREADS")}
    fresh.env |= {"OMP_NUM_THREADS": own} if own else {}
    fresh.write("m.py", "import os\ndef handle(batch, context):\n    return [os.environ['OMP_NUM_THREADS']]\n")
    fresh.serve("m.py", "--workers", 2)
    assert fresh.predict("m", json={}).text == (own or str(max(1, usable_cpus() // 2)))


def test_threads_in_a_models_yaml_overrides_the_environment_for_that_model_alone(fresh):
    fresh.env |= {"OMP_NUM_THREADS": "2", "MKL_NUM_THREADS": "2"}
    for name in ("chosen", "other"):
        source = "import torch\ndef handle(batch, context):\n    return [torch.get_num_threads()]\n"
        fresh.write(f"{name}/handler.py", source)
    fresh.write("chosen/model-config.yaml", "threads: 1\n")
    fresh.serve("chosen", "other", "--workers", 1)
    assert [fresh.predict(name, json={}).json() for name in ("chosen", "other")] == [1, min(2, psutil.cpu_count(False))]


def test_the_front_never_loads_torch(fresh):
    fresh.serve(fresh.write("m.py", "import torch\n" + ECHO))
    assert fresh.predict("m", json=[1]).json() == [1]
    assert fresh.metrics.get("/metrics").ok

    def has_torch(pid):
        return any("libtorch" in region.path for region in psutil.Process(pid).memory_maps())

    assert (has_torch(fresh.process.pid), has_torch(*fresh.pids("m"))) == (False, True)


def test_no_process_or_folder_outlives_sigterm(fresh):
    fresh.serve(fresh.store / fresh.add("m", DAEMONISING))
    pids = fresh.predict("m", json=600).json()
    assert all(map(is_running, pids)) and scratch_folders(fresh)
    fresh.process.terminate()
    assert fresh.process.wait(PATIENCE) == 0
    wait_for(lambda: not any(map(is_running, pids)), "the worker and its daemon to end")
    assert list(fresh.tmp.iterdir()) == []


def test_sigterm_as_soon_as_the_ports_are_open_is_a_clean_stop(fresh):
    # A pipe in place of an earlier server's last memory sample holds the start at that point.
    fresh.write("journal/memory/earlier.lock", "")
    os.mkfifo(sample := fresh.root / "journal/memory/earlier.json")
    fresh.serve(fresh.store / fresh.add("m"), "--set", "journal_dir=journal")
    with open(sample, "wb"):
        fresh.process.terminate()
    assert fresh.process.wait(PATIENCE) == 0
    assert "Traceback" not in fresh.console
    assert list(fresh.tmp.iterdir()) == []


def test_what_sigkill_left_is_cleared_at_the_next_start(fresh):
    archive = fresh.store / fresh.add("m", DAEMONISING)
    fresh.serve(archive)
    worker, daemon = fresh.predict("m", json=600).json()
    (left,) = scratch_folders(fresh)
    fresh.process.kill()
    fresh.process.wait()
    wait_for(lambda: not is_running(worker), "the worker to end")
    assert is_running(daemon) and left.exists()
    fresh.serve(archive)
    wait_for(lambda: not is_running(daemon) and not left.exists(), "the daemon and the folder to go")


def test_as_process_1_the_front_reaps_orphans_and_heeds_sigterm(fresh):
    container = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
    if not shutil.which("unshare") or subprocess.run([*container, "true"], capture_output=True).returncode:
        pytest.skip("no pid namespace can be made here")
    fresh.serve(fresh.write("m.py", textwrap.dedent(DAEMONISING)), wrapper=container)
    (front,) = psutil.Process(fresh.process.pid).children()
    try:
        fresh.wait_healthy()
        (worker,) = front.children()
        assert fresh.predict("m", json=600).ok
        (orphan,) = [child for child in front.children() if child.pid != worker.pid]
        orphan.kill()
        wait_for(lambda: not orphan.is_running(), "the zombie to be reaped")
    finally:
        front.terminate()
    assert fresh.process.wait(PATIENCE) == 0
