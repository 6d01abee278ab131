"""Chromium and Firefox behind one small interface, offline but for a test's own server.

Playwright drives Chromium. It needs a newer Firefox than Debian's, so that one is driven by WebDriver BiDi itself.
"""

import json
import re
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest

AXE = Path(sys.prefix) / "node_modules/axe-core/axe.min.js"
QUIET_CHROMIUM = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
QUIET_CHROMIUM += ["--disable-component-update", "--disable-sync", "--disable-smooth-scrolling"]
QUIET_FIREFOX = {"network.dns.disabled": True, "network.proxy.type": 0, "browser.startup.page": 0}
QUIET_FIREFOX |= {"fission.autostart": False, "dom.ipc.processPrelaunch.enabled": False, "layout.frame_rate": 4}
KEYS = {"Tab": "\ue004", "Enter": "\ue007", "Shift": "\ue008", "Control": "\ue009", "Escape": "\ue00c", "End": "\ue010"}
KEYS |= {"Home": "\ue011", "ArrowLeft": "\ue012", "ArrowUp": "\ue013", "ArrowRight": "\ue014", "ArrowDown": "\ue015"}
_VISITS = count()


def program(*names):
    return next(filter(None, map(shutil.which, names)), None) or pytest.skip(f"needs {names[0]} on PATH")


@contextmanager
def chromium(faults, offline=True):
    """A page. Its errors, and its requests for any other file, go to `faults`."""
    path = program("chromium", "chromium-browser")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=path, args=QUIET_CHROMIUM).new_page(offline=offline)
        page.on("pageerror", faults.append)
        page.on("console", lambda message: faults.append(message.text))
        page.on("request", lambda request: request.is_navigation_request() or faults.append(request.url))
        yield page


@contextmanager
def firefox(faults, profile):
    """The few methods of Playwright's page that `Reader` uses."""
    path, client = program("firefox-esr", "firefox"), pytest.importorskip("websockets.sync.client")
    (profile / "user.js").write_text("".join(f'user_pref("{k}", {json.dumps(v)});' for k, v in QUIET_FIREFOX.items()))
    words = [path, "--headless", "--offline", "--no-remote", "--profile", profile, "--remote-debugging-port=0"]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        try:
            address = next(found[0] for line in process.stderr if (found := re.search(r"ws://127\.0\.0\.1:\d+", line)))
            with client.connect(f"{address}/session", proxy=None, max_size=None, open_timeout=120) as socket:
                yield _bidi_page(socket, faults)
        finally:
            process.terminate()


def _bidi_page(socket, faults):
    numbers = count()

    def call(method, **params):
        socket.send(json.dumps({"id": next(numbers), "method": method, "params": params}))
        while (reply := json.loads(socket.recv(timeout=120)))["type"] == "event":
            faults.append(reply["params"]["text"])
        assert reply["type"] == "success", reply
        return reply["result"]

    call("session.new", capabilities={})
    context = call("browsingContext.create", type="tab")["context"]  # in the first tab, the address bar has the focus
    call("session.subscribe", events=["log.entryAdded"], contexts=[context])

    def evaluate(source):
        source = f"Promise.resolve({source}).then((value) => JSON.stringify(value ?? null))"
        reply = call("script.evaluate", expression=source, target={"context": context}, awaitPromise=True)
        assert reply["type"] == "success", reply["exceptionDetails"]["text"]
        return json.loads(reply["result"]["value"])

    def act(kind, *actions):
        call("input.performActions", context=context, actions=[{"type": kind, "id": kind, "actions": actions}])

    def move(x, y, *then):
        act("pointer", {"type": "pointerMove", "x": x, "y": y}, *({"type": each, "button": 0} for each in then))

    def strokes(keys):
        return [{"type": way, "value": key} for way, order in (("keyDown", 1), ("keyUp", -1)) for key in keys[::order]]

    return SimpleNamespace(
        goto=lambda url: call("browsingContext.navigate", context=context, url=url, wait="complete"),
        set_viewport_size=lambda size: call("browsingContext.setViewport", context=context, viewport=size),
        evaluate=evaluate,
        mouse=SimpleNamespace(move=move, click=lambda x, y: move(x, y, "pointerDown", "pointerUp")),
        keyboard=SimpleNamespace(
            press=lambda chord: act("key", *strokes([KEYS.get(key, key) for key in chord.split("+")])),
            type=lambda text: act("key", *(action for key in text for action in strokes([key]))),
        ),
    )


class Reader:
    """Someone at a page, with a real pointer and real keys."""

    def __init__(self, page):
        self.page, self.js = page, page.evaluate

    def open(self, path, view):
        """A new query makes it a fresh page, whatever was open."""
        self.page.goto(f"{path.as_uri()}?{next(_VISITS)}{view}")
        return self

    def each(self, selector, expression="e.textContent"):
        """`expression` for each element `e` that matches and is shown."""
        found = f"[...document.querySelectorAll({json.dumps(selector)})].filter((e) => e.checkVisibility())"
        return self.js(f"{found}.map((e) => {expression})")

    def one(self, selector, expression="e.textContent"):
        (value,) = self.each(selector, expression)
        return value

    def box(self, selector):
        """Scroll to the first match, and give its left, top, width and height."""
        self.js(f"document.querySelector({json.dumps(selector)}).scrollIntoView({{block: 'center'}})")
        return self.each(selector, "['left', 'top', 'width', 'height'].map((side) => e.getClientRects()[0][side])")[0]

    def click(self, selector):
        left, top, width, height = self.box(selector)
        self.page.mouse.click(left + min(width / 2, 40), top + height / 2)

    def press(self, *chords):
        for chord in chords:
            self.page.keyboard.press(chord)

    def search(self, text):
        """All but the last character is put in at once, which spares the page a search for each."""
        self.js(f"Object.assign(document.getElementById('search'), {{value: {json.dumps(text[:-1])}}}).focus()")
        self.page.keyboard.type(text[-1])

    def back(self, steps=1):
        left = self.js("location.href")
        self.js(f"history.go({-steps})")
        self.until(f"location.href !== {json.dumps(left)}")

    def until(self, condition):
        for _ in range(600):
            if self.js(condition):
                return
            time.sleep(0.05)
        pytest.fail(f"never true: {condition}")

    def is_in_sight(self, selector):
        """Whether the middle of the one match is on the screen, with nothing over it."""
        middle = "((r) => [r.left + r.width / 2, r.top + r.height / 2])(e.getBoundingClientRect())"
        return self.one(selector, f"e.contains(document.elementFromPoint(...{middle}))")

    def accessibility_faults(self):
        if not AXE.exists():
            pytest.skip(f"needs axe-core: npm install --no-save --prefix {sys.prefix} axe-core")
        self.js(AXE.read_text())
        faults = self.js("axe.run({resultTypes: ['violations'], preload: false}).then((found) => found.violations)")
        return [(fault["id"], fault["nodes"][0]["html"]) for fault in faults]

    def cut(self, selector):
        """The text of the matches that is clipped, or lies past the side of the screen."""
        return [text for text in self.each(selector, _CUT) if text]


_CUT = """{
  const range = document.createRange();
  range.selectNodeContents(e);
  let room = document.documentElement.clientWidth;
  for (let box = e; box; box = box.parentElement) {
    if (getComputedStyle(box).overflowX !== "visible") room = Math.min(room, box.getBoundingClientRect().right);
  }
  const { left, right } = range.getBoundingClientRect();
  return (left < 0 || right > room + 0.5) && e.textContent;
}"""
