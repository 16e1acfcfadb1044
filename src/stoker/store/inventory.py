"""Lists what a model runs on: its Python, its packages and its own code."""

import contextlib
import hashlib
import json
import os
import re
import subprocess
from pathlib import Path

from stoker.domain.capture import Inventory
from stoker.domain.secrets import without_secret_variables
from stoker.domain.spec import ModelSpec
from stoker.store.captures import is_capture
from stoker.store.stamps import stamps_in

# The model's own interpreter is asked, since it need not be the server's. Of two versions, the first on the path wins.
_LIST_PACKAGES = """
import json, platform, re, sys
from importlib import metadata
found = {}
for package in metadata.distributions(path=sys.argv[1:] + [path for path in sys.path if path]):
    about = package.metadata
    if about and about.get("Name"):
        found.setdefault(re.sub(r"[-_.]+", "-", about["Name"]).lower(), about.get("Version", ""))
print(json.dumps([platform.python_version(), found]))
"""
_PATIENCE = 30
_MOST_FILES, _READ_OF_EACH = 1000, 1 << 18
# A server that runs in the model's folder writes these there, and a change in them mends nothing.
_LEFT_BY_A_SERVER = re.compile(r"^logs/|^key_file\.json$|^nohup\.out$|\.log(\.\d+)?(\.gz)?$")


def take_inventory(spec: ModelSpec) -> Inventory:
    """Blocking."""
    python, packages = "", {}
    with contextlib.suppress(OSError, subprocess.SubprocessError, ValueError, IndexError):
        listed = subprocess.run(
            [spec.python, "-c", _LIST_PACKAGES, *spec.import_paths],
            cwd="/",
            env=without_secret_variables(os.environ),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PATIENCE,
        )
        python, packages = json.loads(listed.stdout.splitlines()[-1])
    return Inventory(python, packages, _digest_of_code(spec), _digest_of_files(spec.directory))


def _digest_of_files(folder: Path) -> str:
    """Not of their times, which differ between copies."""
    digest = hashlib.sha256()
    sizes = {os.path.relpath(path, folder): size for path, (_, size) in stamps_in(folder).items()}
    try:
        for name in sorted(name for name in sizes if not _LEFT_BY_A_SERVER.search(name))[:_MOST_FILES]:
            if os.path.isfile(folder / name):  # opening a pipe would block
                with open(folder / name, "rb") as file:
                    if not is_capture(start := file.read(_READ_OF_EACH)):
                        digest.update(ascii((name, sizes[name])).encode() + start)
    except OSError:
        return ""
    return digest.hexdigest()


def _digest_of_code(spec: ModelSpec) -> str:
    digest = hashlib.sha256(ascii((spec.handler, spec.model_yaml)).encode())
    try:
        for path in sorted(stamps_in(spec.directory, (".py",))):
            digest.update(ascii(os.path.relpath(path, spec.directory)).encode() + Path(path).read_bytes())
    except OSError:
        return ""
    return digest.hexdigest() if spec.directory.is_dir() else ""
