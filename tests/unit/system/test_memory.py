import mmap
import os
import subprocess
import sys
import textwrap
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from stoker.domain.status import ProcessMemory
from stoker.system.cgroup import read_file
from stoker.system.cpus import usable_cpus
from stoker.system.memory import MemoryMeter, process_memory, raise_oom_score
from support.cgroups import cgroup_or_skip

MB = 1 << 20
V1_UNLIMITED = 9223372036854771712


def lay_out(root, membership, mounts, files, available=12000):
    """A /proc and a cgroup tree as the kernel documents them. Each mount is its top, its folder and its type."""
    mountinfo = ["22 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw"]
    for top, folder, kind in mounts:
        point = str(root / folder).replace(" ", r"\040")
        mountinfo.append(f"30 22 0:26 {top} {point} rw,nosuid shared:4 - {kind}")
    meminfo = {"MemTotal": 16000, "MemFree": 1, "MemAvailable": available, "Mapped": 300, "ShmemPmdMapped": 7}
    files = {
        "proc/self/cgroup": membership,
        "proc/self/mountinfo": "\n".join(mountinfo),
        "proc/meminfo": "".join(f"{name}:  {mb << 10} kB\n" for name, mb in {**meminfo, "Shmem": 100}.items()),
        "proc/vmstat": "nr_free_pages 5\noom_kill 9\n",
        **files,
    }
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")
    return root / "proc"


def stat(**megabytes):
    return "\n".join(f"{name} {mb * MB}" for name, mb in megabytes.items())


def v2_group(folder, limit="max", current=0, high="max", kills=0, whole=0, **usage):
    return {
        f"{folder}/memory.max": limit if limit == "max" else limit * MB,
        f"{folder}/memory.high": high if high == "max" else high * MB,
        f"{folder}/memory.current": current * MB,
        f"{folder}/memory.stat": stat(shmem_thp=1, **usage),
        f"{folder}/memory.events": f"low 0\nhigh 0\nmax 40\noom 5\noom_kill {kills}\noom_group_kill 1",
        f"{folder}/memory.oom.group": whole,
    }


def read_v2(root, path, files, **host):
    mounts = [("/", "cg", "cgroup2 cgroup2 rw,nsdelegate")]
    return MemoryMeter(proc=lay_out(root, f"0::{path}", mounts, files, **host)).read()


def summary(reading):
    return reading.source, reading.limit // MB, reading.used // MB


def test_v2_in_a_namespace_discounts_cache_but_not_shmem_or_mapped_files(tmp_path):
    usage = dict(anon=300, shmem=100, active_file=200, inactive_file=290, file_dirty=80, slab_reclaimable=10)  # noqa: C408
    reading = read_v2(tmp_path, "/", v2_group("cg", 1000, 900, kills=2, whole=1, file_mapped=250, **usage))
    assert summary(reading) == ("cgroup", 1000, 300 + 100 + 150)
    assert (reading.free, reading.oom_kills, reading.kills_whole_group) == (450 * MB, 2, True)


def test_v2_ancestor_with_less_room_binds_though_its_limit_is_higher(tmp_path):
    files = {**v2_group("cg/pod", 2000, 1900, kills=7), **v2_group("cg/pod/app", 1000, 200, kills=1)}
    reading = read_v2(tmp_path, "/pod/app", files)
    assert summary(reading) == ("cgroup", 2000, 1900)
    assert (reading.oom_kills, reading.kills_whole_group) == (1, False)


def test_v2_group_without_the_controller_is_bound_by_its_parent(tmp_path):
    files = {**v2_group("cg/pod", 800, 100, kills=3), "cg/pod/app/cgroup.procs": 1}
    reading = read_v2(tmp_path, "/pod/app", files)
    assert (summary(reading), reading.oom_kills) == (("cgroup", 800, 100), 3)


def test_v2_throttling_threshold_is_a_limit(tmp_path):
    assert summary(read_v2(tmp_path, "/", v2_group("cg", 1000, 100, high=700))) == ("cgroup", 700, 100)


@pytest.mark.parametrize("limit", ["max", 8000])
def test_the_host_binds_when_it_has_less_room(tmp_path, limit):
    reading = read_v2(tmp_path, "/", v2_group("cg", limit, 100), available=1000)
    assert summary(reading) == ("host", 16000, 15200)


def test_without_cgroups_the_kernel_counts_the_kills(tmp_path):
    reading = MemoryMeter(proc=lay_out(tmp_path, "", [], {})).read()
    assert (summary(reading), reading.oom_kills) == (("host", 16000, 4200), 9)


@pytest.mark.parametrize("top", ["/docker/abc", "/"], ids=["bind-mounted", "named-by-the-host"])
def test_v1_container_is_bound_by_an_ancestor_that_it_cannot_see(tmp_path, top):
    files = {
        "c g/memory.limit_in_bytes": V1_UNLIMITED,
        "c g/memory.usage_in_bytes": 500 * MB,
        "c g/memory.oom_control": "oom_kill_disable 0\nunder_oom 0\noom_kill 4",
        "c g/memory.stat": stat(hierarchical_memory_limit=600, total_inactive_file=250, total_mapped_file=50),
    }
    mounts = [(top, "c g", "cgroup cgroup rw,memory"), ("/", "unified", "cgroup2 cgroup2 rw")]
    reading = MemoryMeter(proc=lay_out(tmp_path, "4:memory:/docker/abc\n0::/", mounts, files)).read()
    assert (summary(reading), reading.oom_kills) == (("cgroup", 600, 300), 4)


@pytest.mark.parametrize(
    "membership, kind, files, expected",
    [
        ("0::/a", "cgroup2 cgroup2 rw", {"cg/a/cpu.max": "max 100000"}, 8),
        ("0::/a", "cgroup2 cgroup2 rw", {"cg/a/cpu.max": "250000 100000"}, 3),
        ("0::/a", "cgroup2 cgroup2 rw", {"cg/a/cpu.max": "1600000 100000"}, 8),
        ("0::/a/b", "cgroup2 cgroup2 rw", {"cg/a/cpu.max": "10000 100000", "cg/a/b/cpu.max": "max 100000"}, 1),
        ("2:cpu,cpuacct:/", "cgroup c rw,cpu,cpuacct", {"cg/cpu.cfs_quota_us": 200, "cg/cpu.cfs_period_us": 100}, 2),
        ("2:cpu,cpuacct:/", "cgroup c rw,cpu,cpuacct", {"cg/cpu.cfs_quota_us": -1, "cg/cpu.cfs_period_us": 100}, 8),
    ],
)
def test_usable_cpus_are_the_least_of_affinity_and_quotas(tmp_path, monkeypatch, membership, kind, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))
    assert usable_cpus(lay_out(tmp_path, membership, [("/", "cg", kind)], files)) == expected


def test_a_real_cgroup_counts_what_is_held_and_its_kills_but_not_cache(tmp_path):
    script = """
        import mmap, os, subprocess, sys
        from stoker.system.memory import MemoryMeter
        meter = MemoryMeter()
        with open("cache", "w+b") as file:
            for _ in range(100):
                file.write(bytes(1 << 20))
            os.fsync(file.fileno())
            cached = meter.read()
            mapped = mmap.mmap(file.fileno(), 40 << 20, prot=mmap.PROT_READ)
        mapped[::4096]
        held = b"x" * (60 << 20)
        subprocess.run([sys.executable, "-c", "b'x' * (400 << 20)"])
        mapped[::4096]
        after = meter.read()
        print(after.source, after.limit >> 20, after.oom_kills, cached.used >> 20, after.used >> 20)
    """
    with ExitStack() as stack:
        group = stack.enter_context(cgroup_or_skip(300))
        enter = ["sh", "-c", 'echo $$ > "$0" && exec "$@"', group / "cgroup.procs"]
        output = subprocess.check_output([*enter, sys.executable, "-c", textwrap.dedent(script)], cwd=tmp_path)
    source, limit, kills, cached, after = output.decode().split()
    assert (source, limit, kills) == ("cgroup", "300", "1")
    assert int(cached) < 40
    assert 60 < int(after) < 150


@contextmanager
def obedient_process():
    """Yields a pid, and a function that runs a line of Python there."""
    loop = "import sys\nfor line in sys.stdin: exec(line); print(flush=True)"
    with subprocess.Popen([sys.executable, "-c", loop], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def run(line):
            process.stdin.write(f"{line}\n".encode())
            process.stdin.flush()
            assert process.stdout.readline()

        run("import mmap")
        yield process.pid, run


def test_memory_limit_counts_shared_pages_once_and_growth_at_once(tmp_path):
    # The meter counts its own process. This one may have torch, its share of which changes as other programs end.
    script = "import pathlib, runpy, sys; runpy.run_path(sys.argv[1])['watch_two_grow'](pathlib.Path(sys.argv[2]))"
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script, __file__, tmp_path], env=env, check=True)


def watch_two_grow(folder):
    (folder / "weights").write_bytes(bytes(100 * MB))
    meter = MemoryMeter(1000 * MB, proc=lay_out(folder, "", [], {}))
    with obedient_process() as (one, run_one), obedient_process() as (two, run_two):
        pids = [one, two]
        meter.calibrate(pids)
        start = meter.read(pids).used

        def growth():
            return (meter.read(pids).used - start) / MB

        for run in (run_one, run_two):
            run(f"f = open('{folder}/weights'); m = mmap.mmap(f.fileno(), 0, prot={mmap.PROT_READ}); m[::4096]")
        assert meter.read(pids).source == "memory_limit"
        assert growth() == pytest.approx(100, abs=20), growth()
        meter.calibrate(pids)
        assert growth() == pytest.approx(100, abs=20), growth()
        run_one("held = b'x' * (80 << 20)")
        assert growth() == pytest.approx(180, abs=20), growth()
    assert growth() < 40, growth()


@pytest.mark.parametrize("line, change", [("del held", -100), ("more = b'x' * (100 << 20)", 100)])
def test_memory_limit_counts_what_changes_in_the_middle_of_a_calibration(monkeypatch, line, change):
    meter = MemoryMeter(MB)
    with obedient_process() as (pid, run):

        def read_and_interrupt(path):
            text = read_file(path)
            if text and str(path).startswith(f"/proc/{pid}/smaps"):
                run(line)
            return text

        run("held = b'x' * (100 << 20)")
        meter.calibrate([pid])
        before = meter.read([pid]).used
        monkeypatch.setattr("stoker.system.memory.read_file", read_and_interrupt)
        meter.calibrate([pid])
        assert (meter.read([pid]).used - before) / MB == pytest.approx(change, abs=45)


def test_a_process_is_measured_until_it_is_gone():
    meter = MemoryMeter()
    with obedient_process() as (pid, run):
        before = meter.size_of(pid)
        run("b'x' * (150 << 20); held = b'x' * (50 << 20)")
        assert meter.size_of(pid) - before == pytest.approx(50 * MB, rel=0.1)
        memory = process_memory(pid)
        assert 50 * MB < memory.private <= memory.pss <= memory.rss == memory.private + memory.shared
        raise_oom_score(pid)
        assert Path(f"/proc/{pid}/oom_score_adj").read_text() == "1000\n"
    assert (meter.size_of(pid), process_memory(pid)) == (0, ProcessMemory())


@pytest.mark.parametrize("ours, kills_all, theirs", [(0, 0, "1000"), (625, 0, "1000"), (-997, 0, "3"), (-997, 1, "")])
def test_a_workers_oom_score_rises_only_as_far_as_protects_the_front(tmp_path, ours, kills_all, theirs):
    files = {**v2_group("cg", 500, whole=kills_all), "proc/self/oom_score_adj": ours, "proc/7/oom_score_adj": ""}
    proc = lay_out(tmp_path, "0::/", [("/", "cg", "cgroup2 cgroup2 rw")], files)
    raise_oom_score(7, proc)
    assert (proc / "7/oom_score_adj").read_text().strip() == theirs


@pytest.mark.parametrize(
    "limit, available, learns", [("max", 12000, True), (4000, 12000, True), (400, 12000, False), ("max", 100, False)]
)
def test_a_limit_is_learnt_only_from_a_kill_that_nothing_else_explains(tmp_path, limit, available, learns):
    files = {**v2_group("cg", limit, 100), "cg/memory.peak": 400 * MB}
    meter = MemoryMeter(proc=lay_out(tmp_path, "0::/", [("/", "cg", "cgroup2 cgroup2 rw")], files, available))
    before = summary(meter.read())
    assert meter.learn_limit() == learns
    assert summary(meter.read()) == (("learnt", 400, 100) if learns else before)
