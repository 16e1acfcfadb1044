"""Installs each peer in an environment of its own."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from benchmarks.errors import BenchmarkError

FOLDER = Path(__file__).parent / ".peers"

# The peer itself first, then what it imports without declaring.
REQUIREMENTS = {
    "torchserve": ("torchserve==0.12.0", "PyYAML", "torch-model-archiver==0.12.0", "torch-workflow-archiver==0.2.15"),
    "mms": ("multi-model-server==1.1.11", "setuptools<81"),
    "mosec": ("mosec==0.9.8",),
    "litserve": ("litserve==0.2.19", "python-multipart"),
    "pytriton": ("nvidia-pytriton==0.7.0",),
    # Its libraries are held at releases of its own time, and it gets its own copy of our torch.
    "infinity": (
        *("infinity-emb[server,torch,optimum,logging]==0.0.77", "ctranslate2==4.6.0", "torch==2.13.0", "pyarrow<22"),
        *("transformers<4.49", "sentence-transformers<4", "optimum==1.24.0", "click<8.2"),
    ),
}

_FIND_PACKAGES = """
from importlib.util import find_spec
for spec in filter(None, map(find_spec, ("ts", "mms"))):
    print(spec.origin)
"""


def bin_folder(peer: str) -> Path:
    return FOLDER / peer / "bin"


def install(peer: str) -> None:
    """Does nothing if the environment is already as wanted."""
    home, python = FOLDER / peer, bin_folder(peer) / "python"
    our_packages = sysconfig.get_path("purelib")
    stamp, wanted = home / "installed.txt", "\n".join([*REQUIREMENTS[peer], our_packages])
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Installing {REQUIREMENTS[peer][0]} in {home}", flush=True)
    run(sys.executable, "-m", "venv", home)
    link = Path(run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))")) / "borrowed.pth"
    link.unlink(missing_ok=True)  # or pip would count our packages as the peer's
    run(python, "-m", "pip", "install", "--quiet", *REQUIREMENTS[peer])
    # Everyone runs the same torch. Python does not read the .pth files of a folder that a .pth file adds,
    # so Stoker's ts and mms stay out of sight.
    link.write_text(our_packages + "\n")
    for origin in run(python, "-I", "-c", _FIND_PACKAGES).splitlines():
        if not Path(origin).is_relative_to(home):
            raise BenchmarkError(f"{peer} would import {origin}, which is not its own.")
    stamp.write_text(wanted)


def require(program: str, debian_package: str) -> None:
    if not shutil.which(program):
        raise BenchmarkError(f"{program} is not installed. On Debian: apt-get install {debian_package}")


def run(*command: str | Path) -> str:
    """The command's output."""
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if done.returncode:
        raise BenchmarkError(f"{command[0]} exited with {done.returncode}:\n{(done.stdout + done.stderr)[-2000:]}")
    return done.stdout.strip()
