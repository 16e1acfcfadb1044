"""The dashboard, in a real browser, on a server that wants keys."""

import json
import re
import shlex

import pytest
import requests
from harness import wait_for
from PIL import Image
from selenium.webdriver import Keys
from selenium.webdriver.support.select import Select

from support.browser import chromium
from support.dashboard import note_charts, opened
from support.server import Stoker

MARKUP = "<img src=x onerror=document.title='pwned'><b id=injected>"
HANDLER = """
import pathlib, time
from ts.handler_utils.utils import send_intermediate_predict_response

def hold(path):
    gate = pathlib.Path(path)
    gate.touch()
    while gate.exists():
        time.sleep(0.02)

class Handler:
    def initialize(self, context):
        self.kept = []

    def handle(self, batch, context):
        body = batch[0]["body"]
        if body == "headers":
            return [context.get_all_request_header(0)]
        if body == "leak":
            self.kept.append(bytearray(b"x") * (20 << 20))
        if isinstance(body, str) and body.startswith("fail"):
            raise ValueError(body)
        if isinstance(body, str) and body.startswith("hold "):
            hold(body.removeprefix("hold "))
        if isinstance(body, str) and body.startswith("stream "):
            for piece in ("caf\\u00e9".encode()[:4], "caf\\u00e9".encode()[4:] + b" au"):
                send_intermediate_predict_response([piece], context.request_ids, "", 200, context)
            hold(body.removeprefix("stream "))
            if body.endswith("fail"):
                raise RuntimeError("half-way")
            return [" lait"]
        if isinstance(body, dict) and "type" in body:
            return [type(body).__name__]
        return [body]
"""


def key(server, kind):
    return json.loads(server.read("key_file.json"))[kind]["key"]


def bearer(server, kind):
    return {"Authorization": f"Bearer {key(server, kind)}"}


def predict(server, model, text):
    return server.predict(model, data=text, headers={**bearer(server, "inference"), "Content-Type": "text/plain"})


@pytest.fixture(scope="module")
def server():
    with Stoker() as server:
        server.add("echo", HANDLER)
        server.add("leaky", HANDLER, {"maxWorkerMemory": "100Mi"}, version="2.1")
        server.start(flags=["--ncs", "--enable-model-api"], load_models="echo.mar,leaky.mar", memory_limit="1Gi")
        server.wait_healthy()
        yield server


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        note_charts(browser)
        yield browser


@pytest.fixture
def locked(server, browser):
    with opened(browser, server) as page:
        yield page


@pytest.fixture
def page(server, locked):
    locked.sign_in(key(server, "management"))
    locked.wait("#models", "echo")
    return locked


def test_it_asks_for_the_management_key_and_keeps_it_for_the_tab(server, locked):
    for wrong in ("wrong é", key(server, "inference")):
        locked.sign_in(wrong)
        locked.wait("#key-refused", "wrong or has expired")
        assert "echo" not in locked.browser.page_source
    locked.sign_in(key(server, "management"))
    locked.wait("#health", "ready")
    locked.browser.refresh()
    locked.wait("#models", "echo")
    assert locked.browser.execute_script("return localStorage.length") == 0


def test_when_the_key_stops_working_it_gives_a_command_that_makes_a_new_one(server, page):
    assert server.management.get("/token?type=management", headers=bearer(server, "API")).ok
    page.wait("#key-refused", "wrong or has expired")
    assert page.text("#models") == "" and page.text("#sign-out") == "Sign out"
    before = key(server, "management")
    command = page.text("#renewal").replace("API_KEY", key(server, "API")).replace("\\\n", "")
    program, _, header, url = shlex.split(command)
    assert program == "curl" and requests.get(url, headers=dict([header.split(": ")]), timeout=30).ok
    assert key(server, "management") != before
    page.sign_in(key(server, "management"))
    page.wait("#models", "echo")


def test_requests_with_a_wrong_key_show_as_the_models_errors(server, page):
    assert server.predict("echo", data="x", headers={"Authorization": "Bearer old"}).status_code == 400
    page.wait("#models", "1 wrong or expired key")


def test_signing_out_leaves_neither_the_key_nor_the_data(page):
    page.one("#sign-out").click()
    page.wait("#sign-in", "needs its management key")
    assert "echo" not in page.browser.page_source and page.text("#key-refused") == ""
    assert page.browser.execute_script("return sessionStorage.length") == 0


def test_its_data_needs_the_key_and_none_of_it_is_on_the_inference_port(server):
    for method, path in [("GET", "/ui/state"), ("GET", "/ui/incidents/1"), ("POST", "/ui/try/echo/1.0")]:
        assert server.management.request(method, path).json()["type"] == "InvalidKeyException"
        assert server.inference.request(method, path, headers=bearer(server, "management")).status_code == 404
    assert server.management.get("/ui/static/..%2Fstate.py").status_code == 404
    for query in ("span=1y", "since=yesterday", "incidents=all"):
        assert server.management.get(f"/ui/state?{query}", headers=bearer(server, "management")).status_code == 400


def test_it_shows_workers_and_loads_nothing_from_elsewhere(server, page):
    (worker,) = server.describe("echo", headers=bearer(server, "management"))["workers"]
    page.wait("#models", rf"echo 1\.0 ready {worker['id']} ready pid {worker['pid']}.*leaky 2\.1")
    loaded = page.browser.execute_script("return performance.getEntriesByType('resource').map((each) => each.name)")
    assert len(loaded) > 5 and all(url.startswith(f"{server.management.url}/ui/") for url in loaded)


def test_the_charts_follow_traffic_and_mark_a_leaks_replacements(server, page):
    page.choose("leaky")
    assert "echo" not in page.text("#models")
    assert all(predict(server, "leaky", "leak").ok for _ in range(7))
    page.wait("#memory figcaption", r"\d+ workers? replaced.*[\d.]+ MB used by Stoker.*1 GB memory_limit")
    wait_for(lambda: "memory leak" in page.text("#incidents"), "the incident")
    page.one("summary").click()
    page.wait("#incidents", r"memory leak.*Cause.*handler\.kept.*Fix")
    page.wait("#models", r"\d for max worker memory")

    def figures():
        assert predict(server, "leaky", "hello").ok
        captions = page.text("figcaption")  # read one by one, so the first may be of an earlier, idle moment
        found = re.search(r"([\d.]+) in all.*\d m?s mean.*\d m?s p99.*Batch size.*\b1 mean", captions, re.S)
        return found and float(found[1]) > 0

    wait_for(figures, "the figures")


def test_what_a_handler_or_client_wrote_is_shown_as_text(server, page):
    page.send(MARKUP)
    page.wait("#reply", re.escape(MARKUP))
    page.send(f"fail {MARKUP}")
    page.wait("#outcome", "503")
    page.one("#outcome a").click()
    page.wait("details:focus-within dl", re.escape(f"ValueError: fail {MARKUP}"))
    page.wait("details:focus-within pre", re.escape(MARKUP) + r".*handler\.py line \d+, in handle\s+raise ValueError")
    assert not page.all("main img, #injected") and page.browser.title == "Stoker: ready"


def test_a_failed_model_is_explained_at_the_top_and_its_link_can_be_shared(server, page):
    url = server.add("broken", "import absent_module")
    admin = bearer(server, "management")
    server.management.post("/models", params={"url": url, "initial_workers": 1, "synchronous": False}, headers=admin)
    try:
        page.wait("#failures", r"broken 1\.0 has failed\..*absent_module")
        page.wait("#recent", r"\d+ incidents? in 15 minutes")
        assert page.text("#health") == "failed" and page.text("#models").startswith("broken")
        link = page.one("#failures a").get_attribute("href")
        assert predict(server, "echo", "fail, and be the latest incident").status_code == 503
        page.browser.get("about:blank")
        page.browser.get(link)
        page.wait("details[open]:focus-within", r"broken.*Cause.*absent_module.*Fix.*Evidence.*import absent_module")
    finally:
        server.management.delete("/models/broken", headers=admin)
    wait_for(lambda: page.text("#failures") == "", "the banner to go")


def test_it_all_works_by_keyboard(server, page):
    assert predict(server, "echo", "fail").status_code == 503
    page.browser.refresh()
    wait_for(lambda: page.drawn("rate")[0], "a point")
    page.tab_to(".plot")
    page.press(Keys.HOME)
    first = page.wait("#rate figcaption", r"\d\d:\d\d:\d\d")[0]
    wait_for(lambda: page.press(Keys.RIGHT) or first not in page.text("#rate figcaption"), "a later time")
    page.press(Keys.ESCAPE)
    assert ":" not in page.text("#rate figcaption")

    page.tab_to("summary")
    page.press(Keys.ENTER)
    page.wait("details[open] pre", "ValueError")
    page.press(Keys.ENTER)
    assert page.has_focus("details:not([open]) summary")

    page.tab_to("#target")
    page.press("l")
    page.tab_to("#body")
    page.press('{"a": [1]}')
    page.tab_to("#send")
    page.press(Keys.ENTER)
    page.wait("#outcome", "^200")
    assert json.loads(page.text("#reply")) == {"a": [1]}
    assert page.one("#target").get_attribute("value") == "leaky/2.1"


def test_the_try_box_sends_files_and_keeps_the_key_from_the_handler(server, page, tmp_path):
    page.send("headers")
    page.wait("#reply", "text/plain")
    assert key(server, "management") not in page.text("#reply")
    (tmp_path / "image").write_bytes(b"\xff\xd8\x00\x01")
    page.send_file(tmp_path / "image")
    page.wait("#outcome", "200.*4 B, binary")
    assert page.text("#reply") == "ff d8 00 01"


def test_the_try_box_sends_a_json_file_as_json(page, tmp_path):
    (tmp_path / "input.json").write_text('{"type": 1}', encoding="utf-8-sig")
    page.send_file(tmp_path / "input.json")
    page.wait("#reply", "^dict$")


def test_the_try_box_shows_a_picture_and_keeps_svg_as_text(page, tmp_path):
    for name in ("a.png", "a.jpg"):
        Image.effect_noise((800, 600), 90).save(tmp_path / name)  # more than fits in one line
        page.send_file(tmp_path / name)
        page.wait("#outcome", "200.*a picture of 800 . 600")
        assert page.one("#reply-extras img").get_property("naturalWidth") == 800 and page.text("#reply") == ""
    (tmp_path / "a.svg").write_text('<svg xmlns="http://www.w3.org/2000/svg"><script>alert(1)</script></svg>')
    page.send_file(tmp_path / "a.svg")
    page.wait("#reply", "^<svg")
    assert not page.all("main img")


@pytest.mark.parametrize(
    ("ending", "reply", "outcome"),
    [("well", "café au lait", "^200"), ("fail", "café au", "Cut short.*Incident"), ("cancel", "café au", "Cancelled")],
)
def test_the_try_box_shows_a_stream_as_it_comes_and_keeps_it(page, tmp_path, ending, reply, outcome):
    gate = tmp_path / ending
    page.send(f"stream {gate}")
    wait_for(gate.exists, "the handler")
    try:
        page.wait("#reply", "^café au$")
        page.wait("#outcome", "200.*so far")
        if ending == "cancel":
            page.one("#send").click()
    finally:
        gate.unlink()
    page.wait("#send", "Send")
    page.wait("#outcome", outcome)
    assert page.text("#reply") == reply


def test_the_evidence_is_that_of_the_repeat_that_is_shown(server, page):
    id = predict(server, "echo", "fail first").json()["incident"]
    page.one(f"#incident-{id} summary").click()
    page.wait("details[open] pre", "fail first")
    assert predict(server, "echo", "fail second").json()["incident"] == id
    page.wait("details[open] dd", "fail second")
    assert "fail second" in page.text("details[open] pre") and "fail first" not in page.text("details[open]")


def test_filters_survive_a_reload_and_the_back_button_undoes_them(page):
    page.one("#models a[data-model=leaky]").click()
    page.wait("#chosen", "leaky")
    Select(page.one("#span")).select_by_value("12h")
    page.browser.refresh()
    page.wait("#models", "^leaky")
    assert (page.value("#model"), page.value("#span")) == ("leaky", "12h")
    page.browser.execute_script("history.go(-2)")
    page.wait("#models", "echo")
    assert (page.value("#model"), page.value("#span")) == ("", "15m")


def test_a_window_of_any_width_leaves_the_page_working(page):
    wait_for(lambda: page.drawn("rate")[0], "a point")
    for width in (99, 70, 47, 20, 1, 1200):
        page.resize(width)
        page.browser.execute_async_script("requestAnimationFrame(() => requestAnimationFrame(arguments[0]))")
        assert page.browser.execute_script("return drawn.rate.width") < max(200, width)
    wait_for(lambda: page.browser.execute_script("return drawn.rate.width") > 300, "the chart to grow again")


def test_a_slow_request_can_be_cancelled(page, tmp_path):
    gate = tmp_path / "gate"
    page.send(f"hold {gate}")
    wait_for(gate.exists, "the handler")
    try:
        page.one("#send").click()
        page.wait("#outcome", "Cancelled")
    finally:
        gate.unlink()
    page.send("again")
    page.wait("#reply", "^again$")


def luminance(colour):
    linear = [part / 3294.6 if part < 11 else ((part / 255 + 0.055) / 1.055) ** 2.4 for part in colour]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


def test_light_and_dark_follow_the_system_or_the_choice_and_both_are_legible(page):
    def is_dark():
        paper = luminance(page.colour(".card:not([hidden])", "backgroundColor"))
        for ink in ("h2", ".quiet", ".good", ".bad", ".main", ".second", "#recent"):
            darker, lighter = sorted([paper, luminance(page.colour(ink, "color"))])
            assert (lighter + 0.05) / (darker + 0.05) >= 4.5, f"{ink} has less contrast than WCAG asks for"
        return paper < 0.5

    for scheme in ("light", "dark"):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        page.browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
        assert is_dark() == (scheme == "dark")
    Select(page.one("#theme")).select_by_value("light")
    page.browser.refresh()
    page.wait("#models", "echo")
    assert not is_dark()
