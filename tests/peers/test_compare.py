"""`stoker compare` between the real TorchServe and Stoker, on one archive."""

import json

from harness import wait_for

from support.commands import run, write
from support.peer import Peer

HANDLER = """
import time, torch
from ts.torch_handler.base_handler import BaseHandler

class Scorer(BaseHandler):
    def initialize(self, context):
        torch.manual_seed(0)
        self.model, self.device = torch.nn.Linear(3, 2), torch.device("cpu")

    def preprocess(self, batch):
        self.wants_array = batch[0]["body"].get("array")
        if media_type := batch[0]["body"].get("type"):
            self.context.set_response_content_type(0, media_type)
        return torch.tensor([row["body"]["x"] for row in batch])

    def postprocess(self, output):
        scores = output.softmax(1)
        return [{"scores": row.numpy() if self.wants_array else row.tolist(), "at": time.time_ns()} for row in scores]
"""


def test_torchserve_and_stoker_are_compared_on_one_archive(theirs):
    with Peer(theirs) as unused, unused.another() as server:
        server.add("m", HANDLER)
        server.start(flags=["--ncs"], load_models="m.mar", default_workers_per_model=1)
        wait_for(lambda: server.read("key_file.json"), "TorchServe's keys")
        write(server.root / "requests", a_json='{"x": [1.0, 2.0, 3.0]}', b_json='{"x": [0.5, -1.0, 0.0]}')
        write(server.root / "requests", c_json='{"x": [1.0, 2.0, 3.0], "type": "application/vnd.scores+json"}')
        write(server.root, relabelled_py=HANDLER.replace("(0, media_type)", '(0, "text/plain")'))
        write(server.root, array_json='{"x": [1.0, 2.0, 3.0], "array": true}', short_json='{"x": [1.0]}')
        url = f"{server.inference.url}/predictions/m"
        key = {"Authorization": f"Bearer {json.loads(server.read('key_file.json'))['inference']['key']}"}
        wait_for(lambda: server.predict("m", json={"x": [0.0] * 3}, headers=key).ok, "the model to load")
        command = ["compare", url, "store/m.mar", "--as", "torchserve", "--config", "config.properties", "--json"]

        done = run(server.root, *command, "--input", "requests")
        report = json.loads(done.stdout)
        assert done.returncode == 0, done.stdout + done.stderr
        assert [(row["verdict"], row["varying"]) for row in report["inputs"]] == [("varies", ["$.at"])] * 3
        assert report["old"]["memory_of"].startswith("java") and report["new"]["memory_bytes"]

        # TorchServe labels only what the handler does, so the label that `stoker serve` adds to JSON is no difference.
        done = run(server.root, "compare", url, "relabelled.py", "--input", "requests", "--json")
        changed = {"path": "content-type", "old": "application/vnd.scores+json", "new": "text/plain"}
        assert [row["differences"] for row in json.loads(done.stdout)["inputs"]] == [[], [], [changed]]

        # A documented difference: TorchServe cannot write a numpy array as JSON.
        done = run(server.root, *command, "--input", "array.json", "--input", "short.json")
        array, short = json.loads(done.stdout)["inputs"]
        assert (done.returncode, array["differences"]) == (1, [{"path": "status", "old": "503", "new": "200"}])
        assert (short["verdict"], short["reason"]) == ("unknown", "Both sides fail, with status 503.")
