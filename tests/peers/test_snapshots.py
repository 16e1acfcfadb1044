"""The real TorchServe starts from a snapshot that Stoker wrote in the middle of a rollout."""

from harness import OPEN

from support.peer import PROBE, Peer
from support.rollouts import start
from support.server import Stoker


def test_torchserve_restores_the_versions_and_the_default(theirs):
    with Stoker() as ours, Peer(theirs) as peer:
        for server in (ours, peer):
            files = [server.add("m", PROBE, version=version, file=f"m{version}.mar") for version in "123"]
        ours.configure(load_models=",".join(files))
        ours.launch("--ts-config", "config.properties", "--model-store", "store", *(f for f in OPEN if f != "--ncs"))
        ours.wait_healthy()
        assert ours.management.put("/models/m/2/set-default").ok
        start(ours, "m/3", canary=10)
        ours.stop()
        snapshot = max((ours.root / "logs/config").glob("*.cfg")).read_text().splitlines()[-1]
        assert "previousDefault" in snapshot
        assert "stepSeconds" in snapshot

        peer.configure(snapshot)
        peer.launch("--ts-config", "config.properties", "--model-store", "store", *OPEN)
        for version in "123":
            peer.wait_ready(f"m/{version}")
        assert peer.describe("m")["modelVersion"] == "2"
