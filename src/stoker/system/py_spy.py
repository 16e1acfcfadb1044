"""Samples a Python process with py-spy, which reads its memory and never stops it, and explains a refusal."""

import asyncio
import contextlib
import os
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path

from stoker.domain.errors import StokerError
from stoker.system.cgroup import PROC, read_file

_CAP_SYS_PTRACE = 19
_SECONDS_TO_ATTACH = 30
_IN_CONTAINERS = (
    "In Docker, start the container with `--cap-add SYS_PTRACE`. In Kubernetes, add SYS_PTRACE to the container's "
    "securityContext.capabilities.add. Then run `stoker profile` in it as root."
)


class Forbidden(StokerError):
    """The kernel does not let this process read a worker's memory."""


def pid_namespace() -> str:
    """A process id means the same to two processes only if this does."""
    with contextlib.suppress(OSError):
        return os.readlink(PROC / "self/ns/pid")
    return ""


async def record(pid: int, seconds: int, with_idle_threads: bool) -> str:
    """The samples in py-spy's raw format. If the process ends, those until then."""
    # Beside this interpreter first, since `sudo` resets PATH.
    program = shutil.which("py-spy", path=sysconfig.get_path("scripts")) or shutil.which("py-spy")
    if not program:
        raise StokerError("py-spy is not installed, so workers cannot be sampled.", "Run `pip install py-spy`.")
    with tempfile.TemporaryDirectory(prefix="stoker-profile-") as folder:
        output = Path(folder, "samples")
        command = [program, "record", "--pid", str(pid), "--duration", str(seconds), "--nonblocking"]
        command += ["--format", "raw", "--full-filenames", "--output", str(output), *["--idle"] * with_idle_threads]
        child = await asyncio.create_subprocess_exec(
            *command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            env={**os.environ, "RUST_BACKTRACE": "0"},
        )
        try:
            _, errors = await asyncio.wait_for(child.communicate(), 2 * seconds + _SECONDS_TO_ATTACH)
        except asyncio.TimeoutError:
            raise StokerError(f"py-spy did not finish with process {pid}.", "The machine may be too busy.") from None
        finally:
            with contextlib.suppress(ProcessLookupError):
                child.kill()
            await child.wait()
        if not child.returncode:
            return read_file(output)
    said = " ".join(errors.decode(errors="replace").split())
    if "permission denied" in said.lower() or "not permitted" in said.lower():
        raise Forbidden(f"This command may not read the memory of worker process {pid} (ptrace).", what_to_allow(pid))
    if not Path(PROC, str(pid)).exists():
        return ""
    raise StokerError(f"py-spy cannot sample process {pid}.", said[:500])


def what_to_allow(pid: int, proc: Path = PROC) -> str:
    """The obstacle that the kernel's own figures show, and how to lift it."""
    ours, theirs = _status(proc / "self"), _status(proc / str(pid))
    scope = read_file(proc / "sys/kernel/yama/ptrace_scope").strip()
    if scope == "3":
        return "kernel.yama.ptrace_scope is 3, which forbids ptrace to everyone. Only a reboot can lower it."
    if _has_ptrace(ours, "CapEff"):
        return (
            "It has CAP_SYS_PTRACE, so a seccomp, AppArmor or SELinux profile is the likely obstacle. "
            "Allow the system calls ptrace and process_vm_readv there."
        )
    if ours.get("Uid") != theirs.get("Uid"):
        obstacle = "The worker runs as another user, and this command lacks CAP_SYS_PTRACE."
    elif scope in ("1", "2"):
        obstacle = f"kernel.yama.ptrace_scope is {scope}, and this command lacks CAP_SYS_PTRACE."
    else:
        obstacle = "It lacks CAP_SYS_PTRACE."
    if not _has_ptrace(ours, "CapBnd"):
        return f"{obstacle} Not even root can gain that capability here. {_IN_CONTAINERS}"
    return f'{obstacle} Run it as root: `sudo "$(which stoker)" profile ...`.'


def _status(folder: Path) -> dict[str, str]:
    rows = (line.partition(":") for line in read_file(folder / "status").splitlines())
    return {name: value.strip() for name, _, value in rows}


def _has_ptrace(status: dict[str, str], capabilities: str) -> bool:
    return bool(int(status.get(capabilities, "0"), 16) >> _CAP_SYS_PTRACE & 1)
