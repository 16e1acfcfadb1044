import json
import os
import resource
import shlex
import subprocess
import zipfile
from pathlib import Path

import pytest
from harness import tool

from stoker.cli.archive import archive
from stoker.domain.errors import ConfigError
from stoker.domain.spec import Registration
from support.archives import MANIFEST, files_in, tarred, write_files, zipped

SOURCES = ["h.py", "w.pt", "e1.txt", "e2.txt", "d/x.txt", "d/sub/y.txt", "d/__pycache__/z.pyc"]
TORCH = ["torch-model-archiver", "--model-name", "m", "-v", "3", "--export-path", "store", "--handler"]
MMS = ["model-archiver", "--model-name", "m", "--handler", "h:handle", "--model-path"]


@pytest.fixture(autouse=True)
def sources(tmp_path, folder, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_files(tmp_path / "src", {name: name for name in SOURCES})


def run(command, *args, **options):
    return subprocess.run([tool(command), *args], capture_output=True, text=True, **options)


@pytest.mark.parametrize(
    "form, file", [("default", "m.mar"), ("zip-store", "m.mar"), ("tgz", "m.tar.gz"), ("no-archive", "m")]
)
def test_what_is_packed_opens_again(store, folder, form, file):
    done = run(*TORCH, "src/h.py:go", "--ser", "src/w.pt", "--extra", "src/d, src/e*.txt,", "--archive-format", form)
    assert done.returncode == 0, done.stderr
    assert os.listdir(folder) == [file]
    package = store.open(Registration(file))
    assert (package.name, package.version, package.handler) == ("m", "3", "h.py:go")
    assert files_in(package.directory) == {MANIFEST, "h.py", "w.pt", "e1.txt", "e2.txt", "x.txt", "sub/y.txt"}
    assert (package.directory / "sub/y.txt").read_text() == "d/sub/y.txt"


@pytest.mark.parametrize(
    "args, said",
    [
        (["absent.py"], "File does not exist: absent.py"),
        (["src/h.py", "--extra-files", "absent"], "File does not exist: absent"),
        (["src/h.py", "--serialized-file", "src/d"], "is a folder"),
        (["src/h.py", "--model-name", "a b"], "special characters"),
        (["src/h.py", "--export-path", "absent"], "not a directory"),
        (["src/h.py", "--runtime", "LSP"], "C++"),
    ],
)
def test_bad_input_gets_one_line(folder, args, said):
    done = run(*TORCH, *args)
    assert (done.returncode, done.stderr.count("\n"), os.listdir(folder)) == (1, 1, [])
    assert said in done.stderr


@pytest.mark.parametrize("form", ["default", "tgz", "no-archive"])
def test_a_failed_write_leaves_the_earlier_archive(store, folder, sources, form):
    command = [*TORCH, "src/h.py", "--archive-format", form]
    assert run(*command).returncode == 0
    assert "already exists" in run(*command).stderr
    (sources / "w.pt").write_bytes(os.urandom(200_000))
    command += ["-f", "-v", "4", "--serialized-file", "src/w.pt"]
    done = run(*command, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)))
    assert done.returncode == 1 and "File too large" in done.stderr
    (file,) = os.listdir(folder)
    assert store.open(Registration(file)).version == "3"
    assert run(*command).returncode == 0
    assert (os.listdir(folder), store.open(Registration(file)).version) == ([file], "4")


def test_a_folder_exported_onto_itself_gains_a_manifest_and_loses_nothing(folder):
    model = write_files(folder / "m", {"h.py": "code", "old.mar": ""})
    for _ in range(2):
        assert run(*MMS, model, "--export-path", folder, "--archive-format", "no-archive", "--f").returncode == 0
    assert files_in(model) == {"h.py", "old.mar", MANIFEST}
    assert (model / "h.py").read_text() == "code"


def test_a_folder_exported_into_itself_does_not_nest(sources):
    for _ in range(2):
        assert run(*MMS, sources, "--export-path", sources, "--archive-format", "no-archive", "-f").returncode == 0
    assert files_in(sources / "m") == {MANIFEST, *SOURCES[:-1]}


def test_links_are_packed_as_the_files_they_lead_to(store, sources):
    (sources / "d/link").symlink_to(sources / "w.pt")
    assert run(*TORCH, "src/h.py", "--extra-files", "src/d", "--archive-format", "tgz").returncode == 0
    assert (store.open(Registration("m.tar.gz")).directory / "link").read_text() == "w.pt"


def test_a_workflow_is_packed():
    flags = ["--workflow-name", "w", "--spec-file", "src/e1.txt", "--handler", "src/h.py", "--extra-files", "src/w.pt"]
    assert run("torch-workflow-archiver", *flags).returncode == 0
    with zipfile.ZipFile("w.war") as war:
        assert set(war.namelist()) == {"e1.txt", "h.py", "w.pt", "WAR-INF/MANIFEST.json"}
        workflow = json.loads(war.read("WAR-INF/MANIFEST.json"))["workflow"]
    assert workflow == {"workflowName": "w", "specFile": "e1.txt", "handler": "h.py"}


def test_stoker_archive_infers_a_folders_model_and_leaves_out_clutter(store, sources, capsys):
    write_files(sources, {".env": "secret", "venv/pyvenv.cfg": "", "old.mar": ""})
    archive("src", output=Path("store"))
    assert "store/src.mar" in capsys.readouterr().out
    package = store.open(Registration("src.mar"))
    model = {"modelName": "src", "modelVersion": "1.0", "handler": "h.py", "serializedFile": "w.pt"}
    assert package.manifest["model"] == model
    assert files_in(package.directory) == {MANIFEST, *SOURCES[:-1]}


def test_stoker_archive_takes_a_lone_handler(store):
    archive("src/h.py:go", model_version="2", include=["src/e1.txt"], output=Path("store"), format="tgz")
    package = store.open(Registration("h.tar.gz"))
    assert (package.name, package.version, package.handler) == ("h", "2", "h.py:go")
    assert files_in(package.directory) == {MANIFEST, "h.py", "e1.txt"}


def test_stoker_archive_keeps_a_folders_manifest(store):
    archive("src/h.py:go", name="kept", model_version="5", format="folder")
    archive("kept", output=Path("store"))
    package = store.open(Registration("kept.mar"))
    assert (package.version, package.handler) == ("5", "h.py:go")


def test_stoker_archive_names_a_missing_source():
    with pytest.raises(ConfigError, match="absent: it does not exist"):
        archive("absent")


@pytest.mark.parametrize(
    "form, files, kept",
    [
        ("folder", {"h/training_data/labels.csv": "a year of work"}, "it has no MAR-INF"),
        ("folder", {"h": "notes"}, "it is a file"),
        ("folder", {f"h/{MANIFEST}": "{}", "h/.git/HEAD": "main"}, r"it holds \.git/HEAD"),
        ("tgz", {"h.tar.gz": tarred({"data/labels.csv": "a year of work"})}, "not an archive"),
        ("tgz", {"h.tar.gz": "notes"}, "not an archive"),
        ("mar", {"h.mar/notes": "notes"}, "not an archive"),
    ],
)
@pytest.mark.parametrize("force", [False, True])
def test_force_replaces_only_an_archive(folder, form, files, kept, force):
    before = {name: (write_files(folder, files) / name).read_bytes() for name in files}
    with pytest.raises(ConfigError, match=f"already exists, and .*{kept}"):
        archive("src/h.py", format=form, force=force, output=folder)
    assert {name: (folder / name).read_bytes() for name in files_in(folder)} == before


def test_the_other_archivers_keep_what_is_no_archive_too(folder):
    write_files(folder, {"m/labels.csv": "work", "w.war": zipped({"WEB-INF/web.xml": ""})})
    for command in (
        [*TORCH, "src/h.py", "--archive-format", "no-archive"],
        [*MMS, "src", "--export-path", "store", "--archive-format", "no-archive"],
        ["torch-workflow-archiver", "--workflow-name", "w", "--spec-file", "src/e1.txt", "--export-path", "store"],
    ):
        assert "--force replaces only an archive" in run(*command, "-f").stderr
    assert files_in(folder) == {"m/labels.csv", "w.war"}


def test_force_drops_what_was_packed_but_not_what_came_later(folder):
    archive("src/h.py", include=["src/e1.txt"], format="folder", output=folder)
    archive("src/h.py", format="folder", output=folder, force=True)
    assert files_in(folder / "h") == {MANIFEST, "h.py"}
    os.utime(folder / "h" / MANIFEST, (0, 0))
    write_files(folder, {"h/results.csv": "work"})
    with pytest.raises(ConfigError, match=r"it holds results\.csv, which came after it was packed"):
        archive("src/h.py", format="folder", output=folder, force=True)


def test_a_folder_that_holds_one_source_keeps_its_other_files(folder):
    write_files(folder, {"h/w.pt": "weights", "h/h.py": "another program"})
    with pytest.raises(ConfigError, match=r"it has its own h\.py"):
        archive("src/h.py", weights=folder / "h/w.pt", format="folder", output=folder, force=True)
    assert (folder / "h/h.py").read_text() == "another program"


def test_two_files_cannot_share_a_name_unless_they_are_equal(sources):
    write_files(sources, {"old/w.pt": "older weights", "copy/w.pt": "w.pt"})
    command = [*TORCH, "src/h.py", "--serialized-file", "src/w.pt", "--extra-files"]
    assert "src/w.pt and src/old/w.pt differ" in run(*command, "src/old").stderr
    assert run(*command, "src/copy").returncode == 0


def test_stoker_archive_asks_which_weights_a_model_class_is_to_have(store, tmp_path):
    handler = "from ts.torch_handler.base_handler import BaseHandler"
    write_files(tmp_path, {"net/handler.py": handler, "net/model.py": "", "net/best.pt": "", "net/last.pt": ""})
    with pytest.raises(ConfigError, match=r"any of best\.pt, last\.pt\. Choose with --weights"):
        archive("net", output=Path("store"))
    write_files(tmp_path, {"best.pt": "unrelated"})
    with pytest.raises(ConfigError, match=r"could mean .*best\.pt or .*net/best\.pt"):
        archive("net", weights=Path("best.pt"), output=Path("store"))
    archive("net", weights=write_files(tmp_path / "run", {"best.pt": "newer"}) / "best.pt", output=Path("store"))
    package = store.open(Registration("net.mar"))
    assert (package.manifest["model"]["serializedFile"], package.manifest["model"]["modelFile"]) == (
        "best.pt",
        "model.py",
    )
    assert (package.directory / "best.pt").read_text() == "newer"


SECRETS = {
    "config.properties": "token_file=keys.dat\nprivate_key_file=tls\\server.der\nkeystore_pass=swordfish\n",
    "conf/urls.properties": "load_models=https://models.example/m.mar?signature=swordfish\n",
    "keys.dat": "swordfish",
    "tls/server.der": "swordfish",
    "deploy/id_ed25519": "-----BEGIN OPENSSH PRIVATE KEY-----\nswordfish\n",
    "account.json": '{"private_key": "-----BEGIN PRIVATE KEY-----\\nswordfish"}',
    "unnamed.json": '{"inference": "swordfish-1", "management": {"key": "swordfish-2"}}',
    **dict.fromkeys([".env", "prod.env", "store.p12", "secrets.yaml", "key_file.json"], "swordfish"),
    **dict.fromkeys(["credentials.csv", "admin_accessKeys.csv", "client_secret_1.json", "secrets.cfg"], "swordfish"),
    **dict.fromkeys(["password.txt", "hf_token.txt", "api_key.txt", "aws_credentials"], "swordfish"),
}
HARMLESS = {
    "handler.py": "",
    "tls/server.crt": "-----BEGIN CERTIFICATE-----",
    "conf/plain.properties": "keystore_pass=$$PASSWORD$$\nts_header_key_sequence_id=id\ntoken_expiration_min=5\n",
    "tokenizer.json": '{"api": 5}',
    "tokens.txt": "a\nb\n",
    "id_to_token.json": '["a", "b"]',
    "token.txt": "word\n" * 1000,
    "requirements.txt": "--extra-index-url https://me:${INDEX_PASSWORD}@index.example/simple\n",
}


def test_stoker_archive_leaves_out_keys_and_passwords_and_says_so(store, tmp_path, capsys):
    archive(str(write_files(tmp_path / "net", SECRETS | HARMLESS)), output=Path("store"))
    assert files_in(store.open(Registration("net.mar")).directory) == {MANIFEST, *HARMLESS}
    said = capsys.readouterr().out
    assert all(f"Left out {name}: " in said for name in SECRETS) and "swordfish" not in said


def test_stoker_archive_leaves_out_a_link_to_a_secret(store, tmp_path):
    write_files(tmp_path, {"net/handler.py": "", "deploy/prod.env": "swordfish"})
    (tmp_path / "net/settings").symlink_to("../deploy/prod.env")
    archive("net", output=Path("store"))
    assert files_in(store.open(Registration("net.mar")).directory) == {MANIFEST, "handler.py"}


def test_stoker_archive_packs_a_password_in_the_requirements_only_if_asked(store, tmp_path):
    write_files(tmp_path / "net", {"handler.py": "", "requirements.txt": "-i https://me:swordfish@index.example/\n"})
    with pytest.raises(ConfigError, match=r"requirements\.txt has a password in a URL") as refusal:
        archive("net", output=Path("store"))
    assert "swordfish" not in str(refusal.value) and not Path("store/net.mar").exists()
    archive("net", include=["net/requirements.txt"], output=Path("store"))
    assert "swordfish" in store.open(Registration("net.mar")).requirements.read_text()


def test_stoker_archive_includes_a_secret_only_if_it_is_named_outright(store, tmp_path, capsys):
    write_files(tmp_path / "extra", {"a.key": "", "b.key": "", "c.txt": ""})
    archive("src/h.py", include=["extra", "extra/*", "extra/a.key"], output=Path("store"))
    assert files_in(store.open(Registration("h.mar")).directory) == {MANIFEST, "h.py", "a.key", "c.txt"}
    assert [line.split(":")[0] for line in capsys.readouterr().out.splitlines()[1:-1]] == ["Left out extra/b.key"]


def test_the_command_that_archive_prints_can_be_pasted(tmp_path, capsys):
    write_files(tmp_path / "m", {"handler.py": "def handle(batch, context):\n    return batch\n"})
    archive("m", output=Path("my store"))
    assert shlex.split(capsys.readouterr().out.partition("Serve it with:")[2]) == ["stoker", "serve", "my store/m.mar"]
