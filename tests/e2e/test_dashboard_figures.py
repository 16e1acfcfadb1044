"""What the dashboard and `stoker status` say can be believed."""

import json
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psutil
import pytest
import requests
from harness import wait_for
from selenium.webdriver.support.select import Select

from support.browser import chromium
from support.dashboard import note_charts, opened
from support.gpus import TORCH_HANDLER, stand_in_variables, weights
from support.grpc_client import INFERENCE, channel, failure
from support.server import Stoker

SLEEPER = """
import time

def handle(batch, context):
    if batch:
        time.sleep(float(batch[0]["body"]))
    return batch and ["ok"]
"""
# Each number raises a type of its own, and so is an incident of its own.
RAISER = """
def handle(batch, context):
    if batch:
        raise type(f"Error{int(batch[0]['body'])}", (Exception,), {})()
"""
LONG = "recommendations-ranking-transformer-multilingual-distilled-quantised-eu-west-variant-"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        note_charts(browser)
        yield browser


@pytest.fixture(scope="module")
def shared():
    """It has no memory limit of its own."""
    with Stoker() as server:
        server.start()
        yield server


@pytest.fixture
def page(server, browser):
    with opened(browser, server) as page:
        yield page


@contextmanager
def traffic(server, model, clients=1, pause=0.05, data="0"):
    """Gives the list of statuses, which grows."""
    statuses, done = [], threading.Event()

    def call():
        while not done.wait(pause):
            with suppress(requests.RequestException):
                statuses.append(server.predict(model, data=data).status_code)

    with ThreadPoolExecutor(clients) as pool:
        for _ in range(clients):
            pool.submit(call)
        try:
            yield statuses
        finally:
            done.set()


def last_minute(server, model):
    return server.management.get("/ui/state", params={"model": model}).json()["lastMinute"]


def status(server, *args):
    return server.run("stoker", "status", "--url", server.management.url, *args).stdout


def test_the_p99_is_that_of_the_slowest_request(server, page):
    assert server.load("steady", SLEEPER).ok
    assert server.predict("steady", data="0").ok
    slowest = max(server.predict("steady", data=wait).elapsed.total_seconds() for wait in ("0.11", "1.07", "0.11"))
    wait_for(lambda: last_minute(server, "steady")["requests"] == 4, "a sample")
    page.choose("steady")
    assert 1.07 <= page.figure("latency", "p99") <= slowest * 1.05
    assert 1.07 <= max(filter(None, page.drawn("latency")[2])) <= slowest
    assert 1.07 <= float(re.search(r"([\d.]+) s\b", page.text("#models"))[1]) <= slowest * 1.05


def test_a_full_queue_shows_as_errors_and_does_not_lower_the_latency(server, page):
    assert server.load("full", SLEEPER, {"jobQueueSize": 1}).ok
    page.choose("full")
    with traffic(server, "full", clients=6, data="0.3") as statuses:
        wait_for(lambda: page.figure("rate", "errors") > 0, "errors in the chart")
    wait_for(lambda: last_minute(server, "full")["requests"] == len(statuses), "a sample")
    refused = statuses.count(503)
    page.wait("#models", rf"Errors in the last minute: {refused} queue full")
    share = pytest.approx(100 * refused / len(statuses), abs=1)  # the last answers may be in the page's next refresh
    wait_for(lambda: float(page.wait("#models", r"([\d.]+) %")[1]) == share, "the share of errors")
    assert page.figure("latency", "mean") >= 0.3
    assert f"{refused} queue full" in status(server, "full")


def test_every_model_has_its_rate_and_each_kind_of_failure_is_an_error(server, page):
    source = """
    def handle(batch, context):
        if batch and batch[0]["body"] == b"404":
            context.set_response_status(404, "No such item")
        return batch and [1 / int(batch[0]["body"])]
    """
    names = [f"m{number}" for number in range(13)]
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda name: server.load(name, source, workers=int(name == "m0")).ok, names))
    for name in names[1:] * 5:
        assert server.predict(name, data="1").status_code == 503
    assert [server.predict("m0", data=body).status_code for body in ("1", "0", "404")] == [200, 503, 404]
    wait_for(lambda: last_minute(server, "m0")["requests"] == 3, "a sample")
    page.choose("m0")
    assert last_minute(server, "m0")["problems"] == {"handler_raised": 1, "status_404": 1}
    assert last_minute(server, "m12")["problems"] == {"no_workers": 5}
    assert max(filter(None, page.drawn("rate")[1])) > 0
    page.wait("#models", "67 %")


def test_requests_that_are_refused_before_the_queue_are_errors_too(server):
    assert server.load("strict", SLEEPER, {"maxRequestSize": 1000}).ok
    assert server.predict("strict", data="0" * 2000).status_code == 413
    assert server.predict("strict/1.0", data="0", headers={"Content-Encoding": "gzip"}).status_code == 400
    assert server.predict("unknown", data="0", headers={"Content-Encoding": "gzip"}).status_code == 400
    with channel(server.grpc_inference_port) as over:
        assert failure(over, INFERENCE, "Predictions", model_name="strict", input={"body": b"0" * 2000})
    assert server.predict("strict", data="0").ok
    wait_for(lambda: last_minute(server, "strict")["requests"] == 4, "a sample")
    assert last_minute(server, "unknown")["requests"] == 0
    [model] = json.loads(status(server, "strict", "--json"))["models"]
    minute = model["lastMinute"]
    assert (minute["requests"], minute["errors"]) == (4, 3)
    assert minute["errorsByReason"] == {"too_large": 2, "bad_request": 1}
    assert minute["requestsPerSecond"] > 0 and minute["meanSeconds"] == minute["p99Seconds"] > 0


def test_a_shadows_copies_count_for_its_version_and_not_for_the_model(server):
    for version, source in [("1.0", SLEEPER), ("2.0", SLEEPER.replace("float(", "0.3 + float("))]:
        assert server.load("shaded", source, {"idempotent": True}, version=version, file=f"shaded{version}.mar").ok
    assert server.management.post("/models/shaded/2.0/rollout", params={"shadow": "true"}).ok
    wait_for(lambda: server.describe("shaded/2.0")["rollout"]["state"] == "running", "the shadow")
    slowest = max(server.predict("shaded", data="0").elapsed.total_seconds() for _ in range(3))

    def requests_by_version():
        models = server.management.get("/ui/state").json()["models"]
        return [model["lastMinute"]["requests"] for model in models if model["modelName"] == "shaded"]

    wait_for(lambda: requests_by_version() == [3, 3], "a sample")
    minute, metrics = last_minute(server, "shaded"), server.metrics.get("/metrics").text
    assert minute["requests"] == 3 and minute["p99"] <= slowest
    assert 'stoker_request_duration_seconds_count{model="shaded"} 3' in metrics
    assert 'stoker_version_request_duration_seconds_count{model="shaded",version="2.0"} 3' in metrics
    assert server.management.delete("/models/shaded/2.0").ok


def test_the_present_figures_are_those_of_the_last_seconds_in_the_long_view_too(server, browser):
    assert server.load("recent", SLEEPER).ok
    with opened(browser, server, "?span=12h&model=recent") as page:
        with traffic(server, "recent"):
            wait_for(lambda: page.figure("rate", "in all") > 0, "traffic")
        state = server.management.get("/ui/state", params={"span": "12h", "model": "recent"}).json()
        assert state["latest"][-1]["rate"] > 0 or state["latest"][-2]["rate"] > 0
        assert page.figure("queue", "waiting") == 0


def test_what_was_written_for_a_model_that_has_left_goes_to_no_other(server, page):
    assert server.load("staying", SLEEPER).ok and server.load("leaving", SLEEPER).ok
    page.wait("#target", "leaving")
    Select(page.one("#target")).select_by_value("leaving/1.0")
    page.one("#body").send_keys("0")
    assert server.management.delete("/models/leaving").ok
    page.wait("#target option:checked", r"leaving \(not registered\)")
    page.one("#send").click()
    assert page.text("#outcome") == page.text("#route") == ""
    assert server.register("leaving.mar", initial_workers=1).ok
    page.wait("#route", "leaving/1.0")


def test_a_link_to_a_model_that_has_left_does_not_say_that_there_are_none(server, browser):
    with opened(browser, server, "?model=gone") as page:
        assert page.wait("#no-models", ".+")[0] == "gone is not registered."


def test_the_try_box_takes_what_the_model_allows(server):
    source = "def handle(batch, context): return batch and [len(batch[0]['body'])]"
    assert server.load("roomy", source, {"maxRequestSize": 8 << 20}).ok and server.load("usual", source).ok
    assert '"status": 200' in server.management.post("/ui/try/roomy/1.0", data=bytes(7 << 20)).text
    for model, size, limit in [("roomy", 9 << 20, 8 << 20), ("usual", 7 << 20, 6553500)]:
        assert f"({limit} bytes)" in server.management.post(f"/ui/try/{model}/1.0", data=bytes(size)).json()["message"]


def test_the_try_box_keeps_up_with_many_small_pieces_and_keeps_an_example_exact(server, page):
    source = """
    from typing import Annotated
    from pydantic import Field

    def predict(seed: Annotated[int, Field(examples=[2**63 - 1])], words: Annotated[int, Field(examples=[6000])]):
        yield from ["word "] * words
        yield str(seed)
    """
    assert server.load("wordy", source).ok
    page.choose("wordy")
    wait_for(lambda: "seed" in page.value("#body"), "the example")
    page.one("#send").click()
    page.wait("#outcome", r"^200 [\d.]+ m?s,")
    assert page.text("#reply") == "word " * 6000 + str(2**63 - 1)


def test_without_a_limit_the_memory_is_stokers_own(server, page):
    if server.management.get("/ui/state").json()["limitSource"] != "host":
        pytest.skip("this machine's cgroup has a memory limit")
    assert server.load("heavy", "weights = b'x' * (200 << 20)\n" + SLEEPER).ok

    def is_near():
        with suppress(psutil.NoSuchProcess):
            own = sum(process.memory_full_info().pss for process in [server.front(), *server.children()])
            return own > 200 << 20 and page.figure("memory", "used by Stoker") == pytest.approx(own, rel=0.1)

    wait_for(is_near, "the chart to show the processes' own memory")
    page.wait("#memory .legend", "free on the host")


def test_long_names_are_whole_and_the_state_is_in_view_at_any_width(server, page):
    for name in (LONG + "a", LONG + "b"):
        assert server.load(name, RAISER).ok
        server.predict(name, data="1")
    page.wait("#incidents", f"{LONG}b.*{LONG}a")
    hidden = """
        const isCut = (each) => each.scrollWidth > each.clientWidth + 1 && each.clientWidth > 0;
        const isOutside = (each) => each.getBoundingClientRect().right > document.documentElement.clientWidth;
        const all = [...document.querySelectorAll("html, main .name, main .state, #models td")];
        return all.filter((each) => isCut(each) || isOutside(each)).map((each) => each.textContent.slice(0, 200));
    """
    for width in (1360, 1010, 768, 360):
        page.resize(width)
        page.wait("#models", rf"{LONG}a 1\.0\s+ready.*{LONG}b 1\.0\s+ready")
        assert page.browser.execute_script(hidden) == [], width
    page.choose(LONG + "b")
    assert page.text("#route") == f"POST /predictions/{LONG}b/1.0" and page.browser.execute_script(hidden) == []


def test_versions_stand_side_by_side_and_the_try_box_starts_on_the_default(server, page):
    for version in ("1.0", "2.0"):
        assert server.load("twin", SLEEPER, version=version, file=f"twin{version}.mar").ok
    assert server.management.put("/models/twin/2.0/set-default").ok
    page.choose("twin")
    wait_for(lambda: page.value("#target") == "twin/2.0", "the default version")
    assert server.predict("twin/1.0", data="0.25").ok and server.predict("twin", data="0").ok
    assert page.figure("latency", r"p99 of 1\.0") >= 0.25
    page.wait("#latency .legend", r"\d m?s p99 of 2\.0")
    Select(page.one("#target")).select_by_value("twin/1.0")
    count = len(page.drawn("rate")[0])
    wait_for(lambda: len(page.drawn("rate")[0]) > count, "a refresh")
    assert page.value("#target") == "twin/1.0"
    assert server.management.delete("/models/twin/1.0").ok


def test_a_rollout_is_shown_while_it_runs_and_its_rollback_is_explained(server, page):
    assert server.load("rolled", SLEEPER).ok
    assert server.load("rolled", RAISER, version="2.0", file="rolled2.mar").ok
    assert server.management.post("/models/rolled/2.0/rollout", params={"canary": 50}).ok
    page.wait("#rollouts", r"Rollout of rolled 2\.0\s+running, 50 % of requests.*1\.0 old 0 0.*2\.0 new 0 0")
    with traffic(server, "rolled"):
        page.wait("#rollouts", r"rolled back.*1\.0 old [1-9]\d* 0 .*2\.0 new (\d+) \1 \(100 %\)")
    page.one("#rollouts a").click()
    page.wait("details[open]", "rollback.*Cause.*Error0")
    assert server.management.delete("/models/rolled/2.0").ok


def test_a_typed_model_starts_on_its_example_and_its_time_is_shown_by_stage(server, page):
    source = """
    import time

    def predict(count: int = 3) -> list[int]:
        time.sleep(0.2)
        return [0] * count
    """
    assert server.load("typed", source).ok and server.load("words", "def predict(text: str): return [text]").ok
    page.choose("words")
    text = wait_for(lambda: page.value("#body"), "the example")
    page.one("#send").click()
    page.wait("#outcome", "^200")
    page.choose("typed")
    wait_for(lambda: page.value("#body") != text, "the other example")
    assert json.loads(page.value("#body")) == server.describe("typed")["schema"]["example"]
    page.one("#send").click()
    number, unit = page.wait("#stages", r"queue.*decode.*handler\s+([\d.]+) (m?s)\s+encode").groups()
    assert 0.2 <= float(number) / (1000 if unit == "ms" else 1) <= page.figure("latency", "mean") * 1.01
    assert page.text("#outcome").startswith("200")


def test_cold_and_evicted_models_and_gpu_memory_are_shown(fresh, browser):
    fresh.env.update(stand_in_variables(fresh.root / "gpus", 1))
    for name in "abc":
        fresh.add(name, TORCH_HANDLER, weights(14 << 30))
    fresh.start(load_models="a.mar,b.mar,c.mar", load_on_demand="true", number_of_gpu=1)
    with opened(browser, fresh) as page:
        assert fresh.predict("a", json={}).ok and fresh.predict("b", json={}).ok
        page.wait("#models", r"a 1\.0 evicted.*1 eviction.*b 1\.0 ready.*1[45](\.\d)? GB.*c 1\.0 cold")
        wait_for(lambda: 14 << 30 <= page.figure("gpu", "on GPU 0") < 16 << 30, "the card's memory")
        assert page.figure("gpu", "size") == 24 << 30


def gaps(page):
    """The lengths of the breaks in the line of requests."""
    times, rates, *_ = page.drawn("rate")
    return [at - before for before, at, rate in zip(times, times[1:], rates[1:], strict=False) if rate is None]


def test_a_stopped_server_leaves_a_gap(server, page):
    assert server.load("paused", SLEEPER).ok
    page.choose("paused")
    with traffic(server, "paused"):
        wait_for(lambda: page.figure("rate", "in all") > 0, "traffic")
        server.front().send_signal(signal.SIGSTOP)
        try:
            page.wait("#trouble", "does not answer")
        finally:
            server.front().send_signal(signal.SIGCONT)
        wait_for(lambda: max(gaps(page), default=0) > 5, "a gap")
    assert page.text("#trouble") == ""


def test_incidents_keep_their_addresses_and_outlive_the_server(fresh, browser):
    fresh.add("a", RAISER)
    fresh.add("b", RAISER)
    (fresh.store / "corrupt.mar").write_bytes(b"PK\x03\x04 and no more")
    start = {"flags": ["--ncs", "--disable-token-auth"], "load_models": "a.mar,b.mar,corrupt.mar"}
    fresh.start(**start)
    with opened(browser, fresh) as page:
        page.wait("#models", r"^corrupt\s+failed.*zip.*a 1\.0 ready.*b 1\.0 ready")
        assert fresh.predict("corrupt", data="1").status_code == 503
        ids = [fresh.predict(model, data=str(n)).json()["incident"] for model in "ab" for n in range(28)]
        page.wait("#recent", "57 incidents")
        page.wait("#failures", "corrupt has failed.*zip")
        page.wait("#models", "1 model failed")

        page.one(f"#incident-{ids[-3]} summary").click()
        page.wait("details[open] dl", f"Error25.*{ids[-3]}")
        copied = browser.current_url
        page.one("#more-incidents").click()
        wait_for(lambda: len(page.all("details")) == 57, "the rest of the list")

        fresh.stop()
        page.wait("#trouble", r"does not answer.*how it stood at \d\d:\d\d")
        assert page.text("#health") == "unreachable" and "a 1.0" in page.text("#models")
        fresh.start(**start)
        wait_for(lambda: gaps(page), "a gap for the restart")
        page.wait("#incidents", "Error27")
        assert ids[-1] in status(fresh, "b") and re.search("corrupt +- +failed.*corrupt: .*zip", status(fresh), re.S)
        in_json = json.loads(status(fresh, "b", "--json"))["incidents"]
        assert [incident["id"] for incident in in_json] == ids[:27:-1]

        for address, id in [(copied, ids[-3]), (copied.replace(ids[-3], ids[0]), ids[0])]:
            browser.get("about:blank")
            browser.get(address)
            page.wait("details[open]:focus-within dl", f"{id}.*From the journal.*handler.py line")
            assert len(page.all("details[open]")) == 1
        for unknown in ("0badc0de", ids[0][:4], "trouble", ".."):
            browser.get(copied.replace(ids[-3], unknown))
            page.wait("#incident-trouble", f"{re.escape(unknown)} was not found")
            assert not page.all("details[open]")
