"""The dashboard in a browser, as an operator uses it."""

import re
from contextlib import contextmanager, suppress

from harness import wait_for
from selenium.common import StaleElementReferenceException
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.select import Select

_UNITS = {"ms": 0.001, "s": 1, "kB": 1 << 10, "MB": 1 << 20, "GB": 1 << 30, "": 1}

# uPlot keeps no list of its charts, so the page's are noted as they are made.
_NOTE_CHARTS = """
let library;
window.drawn = {};
Object.defineProperty(window, "uPlot", {
  get: () => library,
  set(real) {
    library = new Proxy(real, {construct: (_, args) => (drawn[args[2].closest("figure").id] = new real(...args))});
  },
});
"""


def note_charts(browser):
    browser.execute_cdp_cmd("Page.addScriptToEvaluateOnNewDocument", {"source": _NOTE_CHARTS})


@contextmanager
def opened(browser, server, suffix=""):
    """Whatever the page complains of in the console fails the test."""
    browser.get(f"{server.management.url}/ui{suffix}")
    try:
        yield Page(browser)
    finally:
        complaints = [entry["message"] for entry in browser.get_log("browser") if entry["source"] != "network"]
        browser.execute_script("sessionStorage.clear(); localStorage.clear()")
        browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
        browser.get("about:blank")
        assert complaints == []


class Page:
    def __init__(self, browser):
        self.browser = browser

    def all(self, selector):
        return self.browser.find_elements("css selector", selector)

    def one(self, selector):
        return wait_for(lambda: self.all(selector), selector)[0]

    def text(self, selector):
        """What can be seen of the elements. The page redraws itself, so they may go while being read."""
        while True:
            with suppress(StaleElementReferenceException):
                return "\n".join(element.text for element in self.all(selector)).strip()

    def wait(self, selector, pattern):
        return wait_for(lambda: re.search(pattern, self.text(selector), re.DOTALL), f"{pattern} in {selector}")

    def figure(self, chart, label):
        """The figure above a chart, in seconds or bytes."""
        number, unit = self.wait(f"#{chart} .legend", rf"([\d.]+) ?({'|'.join(_UNITS)}) {label}").groups()
        return float(number) * _UNITS[unit]

    def drawn(self, chart):
        """The times of a chart, and then the values of each line. A line breaks at None."""
        return self.browser.execute_script("return drawn[arguments[0]]?.data ?? [[], []]", chart)

    def choose(self, model):
        wait_for(lambda: self.all(f"#model option[value='{model}']"), f"{model} in the menu")
        Select(self.one("#model")).select_by_value(model)
        self.wait("#chosen-name", f"^{model}$")

    def resize(self, width, height=800):
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)

    def value(self, selector):
        return self.one(selector).get_attribute("value")

    def press(self, *keys):
        ActionChains(self.browser).send_keys(*keys).perform()

    def has_focus(self, selector):
        return self.browser.execute_script("return document.activeElement.matches(arguments[0])", selector)

    def tab_to(self, selector):
        for _ in range(60):
            self.press(Keys.TAB)
            if self.has_focus(selector):
                return
        raise AssertionError(f"Tab does not reach {selector}")

    def sign_in(self, text):
        wait_for(lambda: self.has_focus("#key"), "the prompt for the key")
        self.press(text, Keys.ENTER)

    def send(self, text):
        self.wait("#send", "Send")
        self.one("#body").clear()
        self.one("#body").send_keys(text, Keys.CONTROL, Keys.ENTER)

    def send_file(self, path):
        self.wait("#send", "Send")
        self.one("#file").send_keys(str(path))
        self.one("#send").click()

    def colour(self, selector, property):
        script = "return getComputedStyle(document.querySelector(arguments[0]))[arguments[1]]"
        return [int(part) for part in re.findall(r"\d+", self.browser.execute_script(script, selector, property))[:3]]
