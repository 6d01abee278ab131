"""The server's page, and the report of the recommender that it serves, in Chromium."""

import json
import threading
from contextlib import contextmanager

import numpy as np
import polars as pl
import pytest
import uvicorn

import sidmill
from sidmill.recommender.files import load_model
from sidmill.recommender.report import report
from sidmill.serving.app import create_app
from sidmill.serving.following import Follower
from sidmill.serving.server import listen
from tests.browsers import Reader, chromium
from tests.releases import TINY

MARKUP = """</script><svg onload="window.ran = 1"> & Zoë's #1/2?"""  # titles keep all this
KEYS = [MARKUP, *(f"sku-{n}" for n in range(1, 60))]
TITLES = dict(zip(KEYS, [MARKUP, *(f"{['Mug', 'Bag', 'T-light'][n % 3]} {n}" for n in range(1, 60))], strict=True))
TOKEN = "sésame"
SLOTS = {"Goes with this basket": "basket", "Next order": "next", "New for you": "new", "Buy again": "again"}


@contextmanager
def serving(follower, token=None):
    server = uvicorn.Server(uvicorn.Config(create_app(follower, token=token), log_config=None, ws="none"))
    with listen("127.0.0.1", 0) as socket:
        (thread := threading.Thread(target=server.run, args=([socket],))).start()
        try:
            yield f"http://127.0.0.1:{socket.getsockname()[1]}/"
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """A folder with a `release` and a `model`. Every user has the item whose key and title are markup."""
    folder, rng = tmp_path_factory.mktemp("shop"), np.random.default_rng(0)
    vectors = 5 * np.eye(8)[np.arange(60) % 3] + rng.normal(size=(60, 8))
    items = pl.DataFrame({"key": KEYS, "title": TITLES.values(), "embedding": vectors})
    sidmill.fit(items, model=TINY, train={"epochs": 1}).save(folder / "release")
    rows = [(user, KEYS[n]) for user in range(80) for n in [0, *rng.choice(19, 5) * 3 + user % 3 + 1]]
    log = pl.DataFrame(rows, ["user", "item"], orient="row")
    sidmill.Recommender.fit(folder / "release", log, params={"recommender.epochs": 1}).save(folder / "model")
    return folder


@pytest.fixture(scope="module")
def address(shop):
    with serving(Follower(shop / "release", shop / "model"), TOKEN) as address:
        yield address


@pytest.fixture(scope="module")
def browser():
    faults = []
    with chromium(faults, offline=False) as page:
        yield page, faults


@pytest.fixture
def reader(browser):
    """No page may raise an error, or ask another host for anything."""
    page, faults = browser
    faults.clear()
    page.goto("about:blank")
    page.set_viewport_size({"width": 1280, "height": 640})
    yield Reader(page)
    assert [each for each in map(str, faults) if not each.startswith(("http://127.0.0.1:", "Failed to load"))] == []


def settled(reader):
    reader.until("!desk.hidden && !document.querySelector('[aria-busy=true]')")


def enter(reader, address, view=""):
    reader.page.goto(f"{address}openapi.json")
    reader.js(f"sessionStorage.token = {json.dumps(TOKEN)}")
    reader.page.goto(address + view)
    settled(reader)


def slots(reader):
    rows = "[...e.querySelectorAll('.open')].map((row) => [...row.children].map((part) => part.textContent))"
    return dict(reader.each("#slots section", f"[e.firstChild.textContent, {rows}]"))


def offered(shop, history, **options):
    (items,) = sidmill.Recommender.load(shop / "model").recommend([history], 8, details=True, **options)
    return [[each.title, each.reason] for each in items]


def test_the_page_shows_nothing_until_it_has_the_token(reader, address, shop):
    reader.page.goto(address)
    reader.until("document.activeElement.id === 'token'")
    reader.page.keyboard.type("sesame\n")
    reader.until("!fault.hidden")
    assert (reader.one("#fault"), reader.each("#desk")) == ("That is not this server's token.", [])
    reader.page.keyboard.type(f"{TOKEN}\n")
    settled(reader)
    reader.page.reload()
    settled(reader)
    assert (reader.each("#guard, #fault"), reader.page.url) == ([], address)
    assert slots(reader) == {"Popular now": offered(shop, [])}


def test_the_keyboard_finds_an_item_and_builds_a_basket_that_fills_each_slot(reader, address, shop):
    release = sidmill.load(shop / "release")
    enter(reader, address)
    reader.page.keyboard.type("tlight 8\n")
    reader.until("document.activeElement.id === 'item'")
    settled(reader)
    assert reader.each("#item-title, #item-facts code") == ["T-light 8", "".join(release.tokens("sku-8"))]
    reader.press("Tab", "Enter", "Tab", "ArrowDown", "Tab", "Enter")
    settled(reader)
    basket = ["sku-8", reader.each("#neighbours ol:has(:focus) bdi")[1]]
    assert reader.each("#basket .title") == [TITLES[key] for key in basket]
    expected = {heading: offered(shop, basket, slot=slot) for heading, slot in SLOTS.items()}
    assert slots(reader) == expected | {"Similar to this item": offered(shop, ["sku-8"], slot="similar")}

    reader.js("document.querySelectorAll('#neighbours > button').forEach((more) => more.click())")
    depths = {key: sum(np.cumprod(np.equal(release[key], release["sku-8"]))) for key in release if key != "sku-8"}
    shown = reader.each("#neighbours bdi")
    assert sorted(shown) == sorted(key for key, depth in depths.items() if depth)
    assert [depths[key] for key in shown] == sorted((depths[key] for key in shown), reverse=True)

    reader.click("#variety")
    settled(reader)
    assert slots(reader)["New for you"] == offered(shop, basket, slot="new", per_prefix=1) != expected["New for you"]
    reader.press("Tab", "Tab", "Tab", "Enter")
    settled(reader)
    assert reader.each("#basket li:has(:focus) .title") == [TITLES[basket[1]]]
    reader.back()
    settled(reader)
    assert len(reader.each("#basket li")) == 2


def test_markup_stays_text_and_all_fits_a_phone(reader, address):
    reader.page.set_viewport_size({"width": 390, "height": 640})
    enter(reader, address)
    reader.search("</script> zoes")
    settled(reader)
    reader.click("#results .add")
    reader.click("#results .open")
    reader.page.reload()
    settled(reader)
    assert reader.each("#results .title, #item-title, #item-facts bdi, #basket .title") == [MARKUP] * 4
    assert f"goes with {MARKUP}" in reader.each(".reason")
    assert reader.js("[window.ran, document.querySelectorAll('svg').length]") == [None, 0]
    reader.click("#to-basket")
    assert reader.is_in_sight("#basket .title")
    assert not reader.cut(".title, .faint, h2, button, header p")
    assert reader.accessibility_faults() == []


def test_a_recommenders_report_has_its_figures_its_nights_and_its_lists(reader, shop, tmp_path):
    model, recommender = load_model(shop / "model"), sidmill.Recommender.load(shop / "model")
    assert (shop / "model/report.html").read_bytes() == report(model)
    figures = {f"{name}/{metric}": 0.25 for name in ("champion", "buy_again") for metric in ("ndcg_10", "recall_10")}
    nights = [{"time": n, "cases": 40, **figures, "champion/ndcg_10": n / 10} for n in (1, 2)]
    (tmp_path / "report.html").write_bytes(report(model, [{"time": 0}, *nights]))
    reader.page.set_viewport_size({"width": 390, "height": 640})
    reader.open(tmp_path / "report.html", "")
    methods = [model.metrics["model"], *model.metrics["baselines"].values()]
    shown = reader.each('#figures [data-head="NDCG@10"]', "e.textContent.split(' ')[0]")
    assert shown == [f"{each['ndcg_10']:.4f}" for each in methods]
    reader.press("Tab", "Home")
    assert reader.each(".readout")[0] == "1, 40 orders: champion 0.100, buy-again 0.250"
    best = recommender.recommend([[]], 1)[0]
    assert reader.each("h3 span")[0] == TITLES[best[0]]
    lists = reader.each(".sample", "[...e.children].map((each) => each.textContent)")
    assert lists[:3] == [
        [title for title, _ in offered(shop, best, slot=each)] for each in ("basket", "similar", "next")
    ]
    assert MARKUP in reader.each("h3 span, li") and reader.js("window.ran") is None
    assert not reader.cut("td, li, p, .readout")
    assert reader.accessibility_faults() == []


def test_both_pages_put_the_same_of_retails_titles_first(reader, data, tmp_path):
    records = json.loads((data / "retail/Retail.item.json").read_bytes()).values()
    titles = [" ".join(each["title"].split()) for each in records]
    vectors = np.load(data / "retail/Retail.emb-minilm-td.npy")[:, :16].astype(np.float32)
    items = pl.DataFrame({"key": [f"k{n}" for n in range(len(titles))], "title": titles, "embedding": vectors})
    sidmill.fit(items, model=TINY | {"codebook_sizes": [32] * 3}, train={"epochs": 1}).save(folder := tmp_path / "v1")
    queries = {
        '"9 TLIGHTS"': "9 t-lights",
        "50s red": "50's red",
        '"Jumbo-bag"': "jumbo bag",
    }
    expected = {query: sorted(title for title in titles if words in title) for query, words in queries.items()}
    assert all(expected.values())
    with serving(Follower(folder)) as address:
        for page in (address, (folder / "report.html").as_uri()):
            reader.page.goto(page)
            reader.page.wait_for_selector("#search")
            for query, wanted in expected.items():
                reader.search(query)
                reader.until("!document.querySelector('[aria-busy=true]')")
                shown = reader.each("#results .title")
                assert sorted(shown[: len(wanted)] if page == address else shown) == wanted
            assert reader.each("#no-model h2") == ["No recommendations"] * (page == address)
