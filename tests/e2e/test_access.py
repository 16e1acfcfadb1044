"""Nobody gets in where they do not belong: TorchServe's published flaws, browsers, forgery and secrets."""

import json
import os
import socket
import stat
import tarfile
import tempfile
import zipfile

import grpc
import psutil
import pytest
from harness import OPEN, PATIENCE, assert_error, wait_for

from support.archives import MANIFEST, model_files, running_site, tarred, zipped
from support.browser import chromium
from support.grpc_client import MANAGEMENT, call, channel, failure
from support.namespaces import launch_unshared
from support.other_user import as_nobody
from support.server import ECHO, Stoker

SECRET = "hunter2hunter2"
PARROT = """
from ts.metrics.dimension import Dimension
from ts.utils.util import PredictionException

def handle(batch, context):
    if not batch:
        return None
    how, text = batch[0]["body"]
    print(text, flush=True)
    if how == "raise":
        raise ValueError(text)
    if how == "reject":
        raise PredictionException(text, 422)
    context.set_response_status(200, text, 0)
    context.set_response_content_type(0, text)
    for name, value in {text: "name", "X-Echo": text, "Content-Length": "0", "Transfer-Encoding": "gzip"}.items():
        context.set_response_header(0, name, value)
    context.metrics.add_counter("Words", 1, dimensions=[Dimension("Word", text)])
    return ["done"]
"""
FORGERY = 'a"} 1\r\nFORGED: 1\r\n\r\nFORGED 1\n\x1b]0;title\x07\x1b[2J\x9b2J\u2028FORGED'


@pytest.fixture(scope="module")
def site():
    with running_site() as site:
        yield site


@pytest.fixture(scope="module")
def server(site):
    """Started with a umask that protects nothing, so that every permission is the server's own doing."""
    with Stoker() as server:
        server.env["NO_PROXY"] = server.env["no_proxy"] = "*"
        server.add("m", PARROT)
        allowed = rf"http://([^/]*@)?127\\.0\\.0\\.1:{site.server_port}/allowed/.*"
        options = {"metrics_mode": "prometheus", "model_metrics_auto_detect": "true"}
        umask = os.umask(0)
        try:
            server.start("m", allowed_urls=allowed, cors_allowed_origin="https://console.example", **options)
        finally:
            os.umask(umask)
        yield server


def register_bytes(server, content, file="bad.mar"):
    (server.store / file).write_bytes(content)
    return server.register(file, model_name="bad")


def zip_link(name, target):
    member = zipfile.ZipInfo(name)
    member.external_attr = (stat.S_IFLNK | 0o777) << 16
    return {member: str(target)}


def everything_shown(server, **options):
    files = [path for path in (server.root / "logs").rglob("*") if path.suffix != ".part"]  # about to be renamed
    logs = [path.read_text(errors="replace") for path in files if path.is_file()]
    paths = ["/models", "/incidents", "/workflows"]
    paths += [f"/models/{each['modelName']}" for each in server.management.get("/models", **options).json()["models"]]
    pages = [server.management.get(path, **options).text for path in paths]
    why = [server.run("stoker", "why", *flags).stdout for flags in ((), ("--json",))]
    return "\n".join([server.console, *logs, *pages, *why, server.metrics.get("/metrics").text])


def test_no_member_or_link_leaves_its_archive(server):
    outside = server.root / "outside"
    outside.mkdir()
    (kept := outside / "kept").write_text("mine")
    climbing = "../" * 20 + str(outside)[1:]
    archives = [
        zipped(model_files({f"{climbing}/new": "x"})),
        zipped(model_files({f"{climbing}/new".replace("/", "\\"): "x"})),
        zipped(model_files({f"{outside}/new": "x"})),
        zipped({**zip_link("door", outside), **model_files({"door/new": "x"})}),
        zipped({**zip_link("secret", kept), **model_files()}),
        tarred(model_files({f"{climbing}/new": "x"})),
        tarred(model_files({"door/new": "x"}), ("door", tarfile.SYMTYPE, climbing)),
        tarred(model_files({"file": "x"}), ("file", tarfile.SYMTYPE, str(kept))),
        tarred(model_files({"file": "x"}), ("file", tarfile.LNKTYPE, str(kept))),
        zipped(model_files(configFile=f"{climbing}/kept")),
        zipped(model_files(requirementsFile=str(kept))),
    ]
    for archive in archives:
        assert_error(register_bytes(server, archive), 400, type="InvalidModelException")
    assert (list(outside.iterdir()), kept.read_text()) == ([kept], "mine")


@pytest.mark.parametrize("dots", ["..", "%2e%2e", ".%2E", "%252e%252e"])
def test_dot_dot_passes_neither_the_store_nor_allowed_urls(server, site, dots):
    (server.root / "beside.mar").write_bytes(zipped(model_files()))
    site.requests.clear()
    for url in (f"{dots}/beside.mar", f"{site.url}/allowed/{dots}/private/m.mar"):
        for reply in (server.register(url), server.management.post("/workflows", params={"url": url})):
            assert reply.status_code == 404
            assert "Relative path is not allowed" in reply.text
    assert not site.requests


def test_a_download_cannot_name_a_file_outside_the_store(server, site):
    assert_error(server.register(f"{site.url}/allowed/%2Ftmp%2Fm.mar"), 400, type="DownloadArchiveException")


@pytest.mark.parametrize("name", ["../up", "..", "a/b", "a\\b", "two\nlines", "\x1b[2J"])
def test_a_name_or_version_cannot_be_a_path_or_a_control_code(server, name):
    assert server.register("m.mar", model_name=name).status_code == 400
    assert register_bytes(server, zipped(model_files(modelVersion=name))).status_code == 400


def test_allowed_urls_is_checked_before_a_download_and_on_every_redirect(server, site):
    site.pages["/private/x.mar"] = zipped(model_files())
    site.pages["/allowed/x.mar"] = lambda page: page.answer(302, headers={"Location": "/allowed/hop"})
    site.pages["/allowed/hop"] = lambda page: page.answer(307, headers={"Location": "/private/x.mar"})
    site.requests.clear()
    for url in (f"{site.url}/private/x.mar", f"{site.url}/allowed/x.mar", (server.store / "m.mar").as_uri()):
        assert_error(server.register(url), 404, f"Given URL {url} does not match any allowed URL(s)")
    assert [request.path for request in site.requests] == ["/allowed/x.mar", "/allowed/hop"]
    assert not (server.store / "x.mar").exists()


def test_yaml_builds_no_objects_and_is_bounded(server):
    marker = server.root / "ran"
    bomb = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
    documents = {
        f"a: !!python/object/apply:os.mkdir ['{marker}']": "not valid YAML",
        bomb: "more than 1000000 values",
        "a: " + "[" * 100_000: "nests more than 100 deep",
    }
    workflow = json.dumps({"workflow": {"workflowName": "w", "specFile": "c.yaml"}})
    for text, words in documents.items():
        (server.store / "w.war").write_bytes(zipped({"WAR-INF/MANIFEST.json": workflow, "c.yaml": text}))
        as_model = register_bytes(server, zipped(model_files({"c.yaml": text}, configFile="c.yaml")))
        for reply in (as_model, server.management.post("/workflows", params={"url": "w.war"})):
            assert reply.status_code == 400
            assert words in reply.json()["cause"]
    assert "nests more than 100 deep" in register_bytes(server, zipped({MANIFEST: "[" * 100_000})).text
    assert not marker.exists()


def test_every_port_is_on_its_configured_host_and_workers_open_none(server):
    front = psutil.Process(int(server.pid_file.read_text()))
    ports = [api.port for api in (server.inference, server.management, server.metrics)]
    ports += [server.grpc_inference_port, server.grpc_management_port]

    def listening():
        found = [each for process in (front, *front.children(recursive=True)) for each in process.net_connections()]
        return {(each.laddr.ip.removeprefix("::ffff:"), each.laddr.port) for each in found if each.status == "LISTEN"}

    wait_for(lambda: len(listening()) >= len(ports), "gRPC to listen")
    assert listening() == {("127.0.0.1", port) for port in ports}


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://page.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "https://console.example.page.example"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Host": "rebound.example", "Origin": "http://rebound.example"},
        {"Host": "127.0.0.1.rebound.example"},
    ],
    ids=str,
)
def test_a_web_page_cannot_drive_the_management_port(server, headers):
    calls = [
        ("POST", "/models?url=m.mar&model_name=planted"),
        ("PUT", "/models/m?min_worker=0"),
        ("DELETE", "/models/m/"),
        ("POST", "/workflows?url=w.war"),
        ("GET", "/incidents"),
        ("GET", "/stacks/m"),
        ("GET", "/stages/m"),
    ]
    for method, path in calls:
        assert_error(server.management.request(method, path, headers=headers), 403, type="ForbiddenException")
    assert "planted" not in server.names()
    is_a_page = headers.keys() != {"Host"}  # a reverse proxy passes its own name on
    assert server.predict("m", json=["echo", "a"], headers=headers).status_code == (403 if is_a_page else 200)
    assert server.inference.post("/wfpredict/w", headers=headers).status_code == (403 if is_a_page else 404)


def test_the_servers_own_pages_and_the_configured_origin_may_manage(server):
    own = f"localhost:{server.management.port}"
    for headers in (
        {"Host": own, "Origin": f"http://{own}", "Sec-Fetch-Site": "same-origin"},
        {"Host": "[::1]:9"},
        {"Origin": "https://console.example", "Sec-Fetch-Site": "cross-site"},
    ):
        assert server.management.put("/models/m/1.0/set-default", headers=headers).status_code == 200
        assert server.predict("m", json=["echo", "a"], headers=headers).text == "done"


def test_a_real_browser_runs_a_model_only_from_the_named_origin(fresh, site):
    site.pages["/"] = lambda page: page.answer(200, headers={"Content-Type": "text/html"})
    named = site.url.replace("127.0.0.1", "named.example")
    fresh.add("m", "def handle(batch, context): return batch and ['ran']")
    fresh.start("m", cors_allowed_origin=named)
    fetch = "return fetch(arguments[0], arguments[1]).then(reply => reply.status)"
    with chromium("--host-resolver-rules=MAP *.example 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1") as browser:
        browser.get(f"http://rebound.example:{fresh.inference.port}/ping")
        for method in ("GET", "POST"):
            assert browser.execute_script(fetch, "/predictions/m", {"method": method}) == 403
        browser.get(site.url)
        for method in ("GET", "POST"):
            browser.execute_script(fetch, f"{fresh.inference.url}/m/predict", {"method": method, "mode": "no-cors"})
            wait_for(lambda: f'"{method} /m/predict HTTP/1.1" 403' in fresh.console, "the refusal")  # noqa: B023
        browser.get(named)
        assert browser.execute_script(fetch, f"{fresh.inference.url}/predictions/m", {"method": "POST"}) == 200


def test_another_user_can_neither_register_nor_read_what_handlers_wrote(server):
    assert server.predict("m", json=["raise", "swordfish"]).status_code == 503
    id = server.incidents("m")[0]["id"]
    assert "swordfish" in server.management.get("/models/m").text
    calls = [("POST", "/models?url=m.mar&model_name=planted"), ("DELETE", "/models/m"), ("POST", "/ui/try/m/1.0")]
    calls += [("POST", "/workflows?url=w.war"), ("DELETE", "/workflows/w")]
    calls += [("PUT", "/models/m?min_worker=0"), ("PUT", "/models/m/1.0/set-default")]
    paths = [
        "/incidents",
        f"/incidents/{id}",
        "/stacks/m",
        "/stages/m",
        "/ui/state",
        "/ui/incidents",
        f"/ui/incidents/{id}",
        "/models/m?customized=true",
    ]
    with as_nobody():
        refusals = [server.management.request(*each) for each in calls + [("GET", path) for path in paths]]
        description = server.management.get("/models/m")
        assert server.predict("m", json=["echo", "a"]).text == "done"
    for reply in refusals:
        assert_error(reply, 403, "Without keys, only the server's own user and root may do this.")
    assert id in description.text
    assert "swordfish" not in description.text
    assert "planted" not in server.names()


def test_another_user_is_told_apart_over_grpc(server):
    server.predict("m", json=["raise", "swordfish"])
    with channel(server.grpc_management_port) as own:
        assert "swordfish" in call(own, MANAGEMENT, "DescribeModel", model_name="m").msg
    apart = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    with as_nobody(), grpc.insecure_channel(f"127.0.0.1:{server.grpc_management_port}", apart) as other:
        description = call(other, MANAGEMENT, "DescribeModel", model_name="m").msg
        refusal = failure(other, MANAGEMENT, "RegisterModel", url="m.mar", model_name="planted")
    assert "swordfish" not in description
    assert refusal.code() == grpc.StatusCode.PERMISSION_DENIED
    assert "only the server's own user" in refusal.details()


@pytest.mark.parametrize(("address", "called"), [("::1", "[::1]"), ("localhost", "127.0.0.1")])
def test_another_user_is_told_apart_on_any_local_grpc_address(fresh, address, called):
    fresh.add("m")
    fresh.start("m", grpc_management_address=address)
    target = f"{called}:{fresh.grpc_management_port}"
    apart = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    with grpc.insecure_channel(target, apart) as own:
        assert call(own, MANAGEMENT, "SetDefault", model_name="m", model_version="1.0").msg
    with as_nobody(), grpc.insecure_channel(target, apart) as other:
        for method in ("SetDefault", "ScaleWorker", "UnregisterModel"):
            refusal = failure(other, MANAGEMENT, method, model_name="m", model_version="1.0")
            assert refusal.code() == grpc.StatusCode.PERMISSION_DENIED


@pytest.mark.parametrize("kind", ["unix", "ipv6"])
def test_another_user_is_told_apart_on_any_local_address(fresh, kind):
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        port = fresh.management.port
        address = f"unix:{folder}/s" if kind == "unix" else f"http://[::1]:{port}"
        fresh.is_up = lambda: "Model server started" in fresh.console
        fresh.start(management_address=address, enable_grpc="false")
        if kind == "unix":
            os.chmod(f"{folder}/s", 0o777)

        def status():
            with socket.socket(socket.AF_UNIX if kind == "unix" else socket.AF_INET6) as client:
                client.connect(f"{folder}/s" if kind == "unix" else ("::1", port))
                client.sendall(b"GET /incidents HTTP/1.1\r\n\r\n")
                return int(client.recv(4096).split()[1])

        assert status() == 200
        with as_nobody():
            assert status() == 403


def test_a_handlers_text_cannot_add_a_header_or_move_the_end_of_a_reply(server):
    body = json.dumps(["echo", FORGERY]).encode()
    request = b"POST /predictions/m HTTP/1.1\r\nConnection: close\r\nContent-Type: application/json\r\n"
    with socket.create_connection(("127.0.0.1", server.inference.port), timeout=PATIENCE) as client:
        client.sendall(request + b"Content-Length: %d\r\n\r\n" % len(body) + body)
        with client.makefile("rb") as reply:
            head, _, content = reply.read().partition(b"\r\n\r\n")
    status, *lines = head.splitlines()
    assert (status[:13], content) == (b"HTTP/1.1 200 ", b"done")
    assert b"content-length: 4" in lines
    assert not [
        line for line in lines if line.lower().startswith((b"forged", b"a", b"transfer")) and b"allow" not in line
    ]
    assert b"\x1b" not in head


def test_no_text_forges_a_log_line_a_label_or_a_terminal_code(server):
    assert [server.predict("m", json=[how, FORGERY]).status_code for how in ("echo", "reject", "raise")] == [
        200,
        422,
        503,
    ]
    assert server.predict("x%0AFORGED%1B[2J", params={FORGERY: FORGERY}).status_code == 404
    assert server.register(FORGERY).status_code in (400, 404)
    assert server.register("m.mar", model_name=FORGERY).status_code == 400
    assert server.load("raises", f"raise ValueError({FORGERY!r})").status_code == 500
    assert server.load("misnamed", handler=FORGERY).status_code in (400, 500)
    assert register_bytes(server, zipped(model_files({f"../{FORGERY}": ""}))).status_code == 400
    server.inference.get("/the-last-request")
    wait_for(lambda: "/the-last-request" in server.console, "the log")
    shown = everything_shown(server)
    assert "Words{" in shown
    assert not [line for line in shown.split("\n") if {"\x1b", "\x07", "\x9b", "\u2028"} & set(line)]
    assert not [line for line in shown.splitlines() if line.startswith("FORGED")]


def test_the_credentials_of_a_url_are_shown_nowhere(server, site):
    base = site.url.replace("//", f"//user:{SECRET}@") + "/allowed"
    site.pages["/allowed/good.mar"] = zipped(model_files({"handler.py": ECHO}, modelName="good"))
    site.pages["/allowed/broken.mar"] = zipped(model_files({"handler.py": "1 / 0"}, modelName="broken"))
    site.pages["/allowed/garbage.mar"] = b"garbage"
    site.pages["/allowed/moved.mar"] = lambda page: page.answer(302, headers={"Location": f"/out?sig={SECRET}"})
    replies = [
        server.register(f"{base}/{name}.mar?X-Amz-Signature={SECRET}", initial_workers=1)
        for name in ("good", "good", "broken", "garbage", "moved", "missing", "../out")
    ]
    assert [reply.ok for reply in replies] == [True] + [False] * 6
    replies.append(server.management.post("/workflows", params={"url": f"{base}/garbage.mar?sig={SECRET}"}))
    server.inference.get("/after-the-downloads")
    wait_for(lambda: "/after-the-downloads" in server.console, "the log")
    shown = everything_shown(server) + "".join(reply.text for reply in replies)
    assert "broken.mar" in shown
    assert not [line for line in shown.splitlines() if SECRET in line]


@pytest.mark.parametrize(
    "query",
    [
        f"X-Amz-Algorithm=AWS4&X-Amz-Signature={SECRET}",
        f"sp=r&st=2026-01-01&sv=2022-11-02&sr=b&sig={SECRET}",
        f"Expires=1800000000&Signature={SECRET}&Key-Pair-Id=K2",
        f"response-content-disposition=inline&X-Amz-Signature={SECRET}",
        f"api_key={SECRET}",
    ],
    ids=["s3", "azure-sas", "cloudfront", "s3-other-order", "api-key"],
)
def test_the_query_of_a_url_that_a_handler_quotes_is_shown_nowhere(server, query):
    name, url = f"quotes{len(query)}", f"https://weights.invalid/w.pt?{query}"
    reply = server.load(name, f"print({url!r}, flush=True)\nraise OSError('Forbidden for url: {url}')")
    assert "Forbidden for url: https://weights.invalid/w.pt?***" in reply.text
    journal = server.root / "logs/stoker/incidents"
    wait_for(lambda: (journal / f"{reply.json()['incident']}.json").exists(), "the journal")
    wait_for(lambda: reply.json()["incident"] in server.console, "the log")
    assert SECRET not in reply.text + everything_shown(server)


def test_other_users_can_reach_no_socket_model_weight_pid_file_or_incident(server):
    server.predict("m", json=["raise", "a"])
    journal = server.root / "logs" / "stoker"
    wait_for(lambda: list(journal.glob("incidents/*.json")), "the journal")
    (scratch,) = server.tmp.glob("stoker-*")
    for private in (scratch, journal):
        assert stat.S_IMODE(private.stat().st_mode) == 0o700
    assert not server.pid_file.stat().st_mode & 0o022
    assert set(server.tmp.iterdir()) == {scratch, server.pid_file}
    front = psutil.Process(int(server.pid_file.read_text()))
    sockets = [each.laddr for process in (front, *front.children()) for each in process.net_connections("unix")]
    assert all(path.startswith(f"{scratch}/") for path in filter(None, sockets))


def test_stoker_serve_downloads_nothing_unless_allowed(fresh, site):
    site.requests.clear()
    fresh.serve("--set", "enable_model_api=true")
    reply = fresh.register(f"{site.url}/allowed/m.mar")
    assert reply.status_code == 404
    assert "allowed_urls" in reply.json()["cause"]
    assert not site.requests


def test_stoker_serve_needs_keys_once_management_leaves_loopback_and_never_shows_them(fresh):
    fresh.add("m")
    fresh.serve("store/m.mar", "--set", f"management_address=http://0.0.0.0:{fresh.management.port}")
    fresh.wait_healthy()
    key_file = fresh.root / "key_file.json"
    assert stat.S_IMODE(key_file.stat().st_mode) == 0o600
    keys = {kind: entry["key"] for kind, entry in json.loads(key_file.read_text()).items()}
    bearer = {kind: {"Authorization": f"Bearer {key}"} for kind, key in keys.items()}
    for path in ("/models", "/models/m", "/workflows", "/incidents", "/stacks/m", "/v1/models"):
        for headers in ({}, bearer["inference"], bearer["API"]):
            assert_error(fresh.management.get(path, headers=headers), 400, type="InvalidKeyException")
        assert fresh.management.get(path, headers=bearer["management"]).status_code == 200
    for path in ("/predictions/m", "/invocations", "/m/predict", "/v2/models/m/infer", "/wfpredict/w"):
        assert_error(fresh.inference.post(path, headers=bearer["management"]), 400, type="InvalidKeyException")
    assert fresh.predict("m", data={"no": "body"}, headers=bearer["inference"]).status_code == 503
    wait_for(lambda: "KeyError" in fresh.console, "the incident")
    shown = everything_shown(fresh, headers=bearer["management"])
    assert not [key for key in keys.values() if key in shown]


def test_the_legacy_command_warns_of_an_open_management_port(fresh):
    """In a network of its own, since that port would be open to everybody."""
    anywhere = {f"{role}_address": "http://0.0.0.0:8080" for role in ("inference", "management", "metrics")}
    fresh.configure(enable_grpc="false", **anywhere)
    launch_unshared(fresh, "--net", "true", *OPEN)
    wait_for(lambda: "Anyone who can reach http://0.0.0.0:8080 can run code" in fresh.console, "the warning")


SHOWS_ALL = """
import os

def handle(batch, context):
    if batch and "raise" in batch[0]:
        raise ValueError(f"No tenant in {context.get_all_request_header(0)} or {batch[0]['raise']}")
    return batch and [str([context.get_all_request_header(0), batch[0], dict(os.environ)])]
"""
HTTPS = {"inference_address": "https://127.0.0.1:8443"}
KEYS = {"STOKER_INFERENCE_TOKEN": "swordfish-1", "STOKER_MANAGEMENT_TOKEN": "swordfish-2"}


def test_the_servers_keys_reach_no_handler_incident_or_log(fresh):
    fresh.env |= KEYS | {"A_COPY": "swordfish-2"}
    fresh.serve("store/" + fresh.add("m", SHOWS_ALL))
    fresh.wait_healthy()
    headers = {"Authorization": "Bearer swordfish-1", "X-Api-Key": "swordfish-2", "X-Tenant": "marlin"}
    seen = fresh.inference.post("/m/predict?key=swordfish-1&top=tuna", headers=headers).text
    assert "marlin" in seen
    assert "tuna" in seen
    assert "swordfish" not in seen
    assert fresh.predict("m", data={"raise": "swordfish-1"}, headers=headers).status_code == 503
    wait_for(lambda: "No tenant" in fresh.console, "the incident")
    assert "swordfish" not in everything_shown(fresh, headers={"Authorization": "Bearer swordfish-2"})


def test_without_keys_a_handler_gets_the_authorization_header(fresh):
    fresh.add("m", SHOWS_ALL)
    fresh.start("m")
    assert "Bearer marlin" in fresh.predict("m", headers={"Authorization": "Bearer marlin"}).text


def test_supplied_keys_are_enforced_on_sagemaker(fresh):
    fresh.env |= KEYS
    fresh.write("model/handler.py", ECHO)
    fresh.serve("--sagemaker", "--host", "127.0.0.1", "model")
    fresh.wait_healthy()
    assert_error(fresh.inference.post("/invocations", data=b"x"), 400, type="InvalidKeyException")
    assert fresh.inference.post("/invocations", data=b"x", headers={"Authorization": "Bearer swordfish-1"}).text == "x"


@pytest.mark.parametrize(
    ("command", "settings", "variables", "named"),
    [
        ("stoker serve store", {"tokens_file": "keys.json"}, {}, "tokens_file"),
        ("stoker serve store", {}, {"STOKER_INFERENCE_KEY": "swordfish-1"}, "STOKER_INFERENCE_KEY"),
        ("stoker serve --sagemaker --host 127.0.0.1 store", HTTPS, {}, "--sagemaker would serve plain text"),
        ("stoker ray serve store", {}, {"STOKER_DISABLE_TOKEN_AUTH": "false"}, "STOKER_DISABLE_TOKEN_AUTH"),
        ("torchserve --start --model-store store", {"enable_grpc_ssl": "true  # remote"}, {}, "enable_grpc_ssl"),
        ("torchserve --start --model-store store --disable-token-auth", {}, KEYS, "STOKER_INFERENCE_TOKEN"),
        ("multi-model-server --start", {"disable_token_authorisation": "false"}, {}, "disable_token_authorisation"),
    ],
)
def test_a_mistake_that_would_leave_the_server_open_stops_every_command(fresh, command, settings, variables, named):
    fresh.add("m")
    fresh.configure(**settings)
    fresh.env |= variables
    done = fresh.run(*command.split())
    assert (done.returncode, fresh.is_up()) == (1, False)
    said = done.stdout
    assert named in said
    assert "swordfish" not in said
