"""Stores, in a folder named after this version, one real file of each format that Stoker writes.

Run it when a format gains something: `python tests/samples/make_samples.py`. Never change an earlier version's folder.
"""

import json
import os
import shutil
import sys
from pathlib import Path

HERE = Path(__file__).parent
sys.path[:0] = [str(HERE.parent), str(HERE.parent / "conformance/torchserve")]
os.environ.setdefault("SERVER_BIN", str(Path(sys.executable).parent))

from harness import wait_for  # noqa: E402

from stoker import __version__  # noqa: E402
from support.server import Stoker  # noqa: E402

HANDLER = """\
import os
import time

kept = []


def handle(batch, context):
    action = batch and batch[0]["body"]
    if action == "raise":
        raise ValueError("outer") from KeyError("inner")
    if action == "abort":
        print("about to abort", flush=True)
        os.abort()
    if action == "hang":
        time.sleep(600)
    if action == "leak":
        kept.append(bytearray(b"x") * 20_000_000)
    return batch and ["done"]
"""
MODEL = {"handler.py": HANDLER, "weights.pt": "weights", "model-config.yaml": "jobQueueSize: 7\n", "data/a.txt": "a"}
WORKFLOW = {
    "spec.yaml": "models:\n  m: {url: default.mar, batch-size: 4}\ndag:\n  first: [m]\n",
    "nodes.py": "def first(batch, context):\n    return batch\n",
}


def make_archives(server, folder):
    for name, text in MODEL.items():
        server.write(f"m/{name}", text)
    for name, text in WORKFLOW.items():
        server.write(name, text)
    server.write("extra/data/a.txt", "a")
    torch = "--version 2.0 --handler m/handler.py --serialized-file m/weights.pt --config-file m/model-config.yaml"
    commands = [
        *(
            f"stoker archive m --model-version 2.0 --format {form} --output made/stoker/{form}"
            for form in ("mar", "uncompressed", "tgz", "folder")
        ),
        *(
            f"torch-model-archiver --model-name m {torch} --extra-files extra --archive-format {form} "
            f"--export-path made/torchserve/{form}"
            for form in ("default", "zip-store", "tgz", "no-archive")
        ),
        *(
            f"model-archiver --model-name m --model-path m --handler handler --archive-format {form} "
            f"--export-path made/mms/{form}"
            for form in ("default", "tgz", "no-archive")
        ),
        "torch-workflow-archiver --workflow-name flow --spec-file spec.yaml --handler nodes.py --export-path made",
    ]
    for words in map(str.split, commands):
        (server.root / words[-1]).mkdir(parents=True, exist_ok=True)
        done = server.run(*words)
        assert done.returncode == 0, done.stdout
    shutil.copytree(server.root / "made", folder / "archives")


def make_server_files(server, folder):
    server.add("m", HANDLER, {"responseTimeout": 3, "maxWorkerMemory": "150MB"})
    server.add("m", HANDLER, {"batchSize": 4, "maxBatchDelay": "auto"}, version="2.0", file="m2.mar")
    server.add("broken", "import not_installed")
    server.write("store/damaged.mar", "<html>Access denied</html>")
    server.start(flags=["--enable-model-api"], job_queue_size=50)
    keys = json.loads(server.read("key_file.json"))
    operator, client = ({"Authorization": f"Bearer {keys[role]['key']}"} for role in ("management", "inference"))
    for url, workers in {"broken.mar": 1, "damaged.mar": 1, "m.mar": 1, "m2.mar": 2}.items():
        server.management.post("/models", params={"url": url, "initial_workers": workers}, headers=operator)
    for action in ("raise", "raise", "abort", "hang"):
        server.predict("m", headers=client, json=action)

    journal = server.root / "logs/stoker"

    def has_leaked():
        server.predict("m", headers=client, json="leak")
        return any("memory_leak" in path.read_text() for path in journal.glob("incidents/*.json"))

    wait_for(has_leaked, "a leak to be put on record")
    shutil.copytree(journal, folder / "journal", ignore=shutil.ignore_patterns("*.part"))
    for path in folder.glob("journal/incidents/*.json"):  # where this Python lies is nobody's business
        path.write_text(path.read_text().replace(sys.prefix, "/opt/stoker"))
    shutil.copy(server.root / "key_file.json", folder / "generated-keys.json")
    shutil.copy(max(server.root.glob("logs/config/*-snapshot.cfg")), folder)


if __name__ == "__main__":
    (HERE / __version__).mkdir()
    with Stoker() as server:
        make_archives(server, HERE / __version__)
        make_server_files(server, HERE / __version__)
