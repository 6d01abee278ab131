import json

import numpy as np
import pytest
from typer.testing import CliRunner

import sidmill
from sidmill.cli import app
from sidmill.commands.lookup import Finder
from sidmill.release.diff import diff
from tests.browsers import Reader, chromium, firefox

MARKED = '#tree [aria-selected="true"]'
MLFLOW_PREVIEW = """(html) => document.body.replaceChildren(Object.assign(document.createElement("iframe"), {
  sandbox: "allow-scripts", src: URL.createObjectURL(new Blob([html], {type: "text/html"})), width: 1200, height: 600,
}))"""
everywhere = pytest.mark.parametrize("width", [1280, 390])
in_chromium_alone = pytest.mark.parametrize("browser", ["chromium"], indirect=True)  # for what no browser can vary


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def browser(request, tmp_path_factory):
    faults = []
    with (
        chromium(faults) if request.param == "chromium" else firefox(faults, tmp_path_factory.mktemp("firefox")) as page
    ):
        yield page, faults


@pytest.fixture
def width():
    return 1280


@pytest.fixture
def visit(browser, width):
    """Open a release's report offline. It may raise no error and ask for no other file."""
    page, faults = browser
    faults.clear()
    page.set_viewport_size({"width": width, "height": 640})
    yield lambda folder, view="": Reader(page).open(folder / "report.html", view)
    assert not faults


def spelled(codes):
    return "".join(f"<{letter}_{code}>" for letter, code in zip("abc", codes, strict=False))


def point_at_item(reader, place):
    """Move to a point of the map. Returns its item, and where it is on the screen."""
    left, top, *_ = reader.box("#map")
    fit, drawn = reader.js("frame()"), reader.js("data.map")
    x, y = (fit["scale"] * places[place] for places in drawn["points"])
    reader.page.mouse.move(0, 0)
    reader.page.mouse.move(*(spot := (left + fit["left"] + x, top + fit["top"] + y)))
    return drawn["items"][place], spot


@everywhere
def test_the_first_screen_names_the_data_and_says_what_each_figure_means(visit, films):
    judged = json.loads(CliRunner().invoke(app, ["audit", str(films), "--json"]).stdout)["verdict"]
    reader, metrics = visit(films), sidmill.load(films).metrics
    assert reader.one("h1").startswith("films.parquet ")
    assert reader.one("#verdict h2") == judged["headline"]
    assert reader.each("#verdict li span") == [finding["text"] for finding in judged["findings"]]
    tiles = {name: rest for name, *rest in reader.each("dl div", "[...e.children].map((part) => part.textContent)")}
    assert tiles["neighbour recall"][:2] == [f"{100 * metrics['neighbour_recall']:.3g}%", "higher is better"]
    assert tiles["collisions"][:2] == ["0%", "lower is better"]
    assert all(len(meaning.split()) > 4 for *_, meaning in tiles.values())
    assert not reader.cut("header p, #verdict li, dd, td, figcaption, svg text")


@everywhere
def test_a_curve_has_axes_gives_its_value_at_a_step_and_marks_the_released_one(visit, films, progress):
    history, released = progress
    reader, chart = visit(films), 'figure:has([aria-label="Held-out loss"])'
    assert reader.each(f"{chart} :is(.x-label, .y-label)") == ["loss", "step"]
    assert reader.one(f"{chart} .readout") == f"step {released}, released: {history[released]['eval/loss']:.4g}"
    reader.box(chart)
    middle = "((r) => [e.textContent, r.left + r.width / 2, r.top + r.height / 2])(e.getBoundingClientRect())"
    (_, *tick), *_ = (each for each in reader.each(f'{chart} text[y="100%"]', middle) if each[0] == "10")
    reader.page.mouse.move(tick[0], tick[1] - 40)
    assert reader.one(f"{chart} .readout") == f"step 10: {history[10]['eval/loss']:.4g}"

    values, _, heights = zip(*reader.each(f'{chart} text[x="-6"]', middle), strict=True)
    read_off = np.interp(-reader.one(f"{chart} .marker", middle)[2], -np.array(heights), np.array(values, float))
    assert read_off == pytest.approx(history[10]["eval/loss"], abs=np.ptp(np.array(values, float)) / 50)
    reader.js(f"document.querySelector('{chart} .plot').focus()")
    reader.press("End")
    assert reader.one(f"{chart} .readout").startswith(f"step {max(history)}")

    counts = np.bincount(sidmill.load(films).ids[:, 0])
    assert reader.each(".readout")[0] == f"<a_{counts.argmax()}>: {counts.max()} items"
    assert reader.each(":is(.x-label, .y-label)")[:2] == ["items", "codes, the most used first"]


@in_chromium_alone
def test_the_collision_curve_and_its_tile_have_one_unit_and_a_reason_to_differ(visit, films, progress):
    reader, rate = visit(films), progress[0][progress[1]]["eval/collision_rate"]
    curve = reader.one('figure:has([aria-label="Collisions before assignment"]) .readout').split()[-1]
    tile = reader.each("dd.value")[1]
    assert [curve, tile] == [f"{100 * each:.3g}%" for each in (rate, sidmill.load(films).metrics["raw_collision_rate"])]
    remarks = " ".join(reader.each(".grid ~ p"))
    assert (f"reads {curve} at the released step, and the tile {tile}" in remarks) == (curve != tile)
    assert "collisions may rise" in remarks


@everywhere
def test_a_result_leads_to_its_branch_with_the_item_marked_and_its_id_ready_to_copy(visit, films):
    reader, release = visit(films), sidmill.load(films)
    reader.search("toy story")
    assert reader.each("#results .title") == ["Toy Story (1995)", "Toy Story 2 (1999)", "The Story of a Toy (2001)"]
    reader.click("#results .row")
    assert reader.each(f"{MARKED} :is(.title, code, .key)") == ["Toy Story (1995)", spelled(release["1"]), "key 1"]
    assert reader.is_in_sight(MARKED)
    assert reader.is_in_sight("#copy")
    kin = {f"key {key}" for key in release if release[key][:2] == release["1"][:2]}
    assert kin <= set(reader.each("#tree .key"))
    assert all(count.endswith(" items") or count == "1 item" for count in reader.each(".count"))

    reader.click("#copy")
    reader.until("document.getElementById('copy').textContent !== 'Copy ID'")
    reader.click("#search")
    reader.press("Control+a", "Control+v")
    assert reader.one("#search", "e.value") == spelled(release["1"])


@everywhere
def test_back_and_escape_return_to_the_search_and_a_view_has_an_address(visit, films):
    reader = visit(films)
    reader.click("#search")
    reader.page.keyboard.type("toy s")
    found = reader.each("#results .row")
    for leave in (reader.back, lambda: reader.press("Escape"), lambda: reader.click("#back")):
        item, spot = point_at_item(reader, -1)
        assert reader.one("#tip b") == reader.js(f"data.titles[{item}]")
        reader.page.mouse.click(*spot)
        assert reader.one(f"{MARKED} code") == spelled([reader.js(f"data.codes[0][{item}]")])
        assert reader.is_in_sight(MARKED)
        assert (reader.each("#tip"), reader.each("#results")) == ([], [])
        view, marked = reader.js("location.hash"), reader.one(MARKED)
        leave()
        assert (reader.one("#search", "e.value"), reader.each("#results .row")) == ("toy s", found)

    reader = visit(films, view)
    assert (reader.one("#search", "e.value"), reader.one(MARKED), reader.is_in_sight(MARKED)) == ("toy s", marked, True)
    reader.click("#worst a")
    reader.until("location.hash.startsWith('#item') && chosen === itemByKey.get(view.item)")
    assert reader.one(f"{MARKED} .key") == f"key {reader.each('#worst a')[0]}"
    assert reader.is_in_sight(MARKED)


def test_back_and_forward_take_one_step_and_restore_its_branches_scrolling_and_focus(visit, films):
    reader, scenes = visit(films), []
    rows = "[...document.querySelectorAll('.row')].map((e) => [e.textContent, e.ariaExpanded, e.ariaSelected])"
    places = "[scrollY, tree.scrollTop, results.scrollTop]"

    def scene():
        return reader.js(f"[{places}, location.hash, search.value, document.activeElement.outerHTML, {rows}]")

    def check_back_at(earlier):
        scrolled, *rest = scene()
        assert (scrolled, rest) == (pytest.approx(earlier[0], abs=1), earlier[1:])

    def click(selector):
        reader.box(selector)
        reader.js(f"document.querySelector('{selector}').focus()")
        scenes.append(scene())
        reader.click(selector)

    for selector in ("#tree > :nth-child(2)", "#tree > :nth-child(3)", "#tree > :last-child", "#worst a"):
        click(selector)
    reader.click("#search")
    for words in ("toy", "the"):
        reader.press("Control+a")
        scenes.append(scene())
        reader.page.keyboard.type(words)
    click("#results > :nth-child(40)")
    last = scene()
    assert all(map(any, zip(*(each[0] for each in scenes), strict=True)))  # each of the three has been scrolled

    reader.back()
    reader.back(steps=-1)
    check_back_at(last)
    for earlier in reversed(scenes):
        reader.back()
        check_back_at(earlier)


@in_chromium_alone
def test_links_and_back_work_in_the_sandboxed_frame_of_mlflows_preview(visit, revised):
    page = visit(revised[1]).page
    page.goto((revised[1] / "manifest.json").as_uri())
    page.evaluate(MLFLOW_PREVIEW, (revised[1] / "report.html").read_text())
    frame = page.frame_locator("iframe")
    for link in ("#worst a", "#changes a"):
        key = frame.locator(link).first.text_content()
        frame.locator(link).first.click()
        assert frame.locator(f"{MARKED} .key").text_content() == f"key {key}"
    frame.locator("#chosen-branch").click()
    assert frame.locator(f"{MARKED} code").text_content() == spelled(sidmill.load(revised[1])[key][:1])
    page.evaluate("history.back()")
    frame.locator(f"{MARKED} .key", has_text=f"key {key}").wait_for()


@pytest.mark.parametrize("width", [390])
@in_chromium_alone
def test_the_counts_are_those_of_diff_and_each_lists_its_items(visit, revised):
    old, new = map(sidmill.load, revised)
    reader, found = visit(revised[1]), diff(old, new)
    counts = [found[name] for name in ("moved", "removed", "edited", "added")]
    assert reader.each("#counts b", "Number(e.textContent)") == counts == [40, 1, 2, 3]
    reader.click("#more-changes")
    moved = [[key, spelled(old[key]), spelled(new[key])] for key in new if key in old and old[key] != new[key]]
    assert reader.each("#changes tbody tr", "[0, 2, 3].map((n) => e.children[n].textContent)") == moved
    for kind, keys in {"retired": ["3"], "edited": ["2", "1"], "added": ["301", "302", "303"]}.items():
        reader.click(f"[data-kind={kind}]")
        assert reader.each("#changes a") == keys
    assert not reader.cut("td, #counts button")


@in_chromium_alone
def test_a_search_for_an_old_id_or_a_retired_item_says_what_happened_and_why(visit, films, revised):
    first, reader = sidmill.load(films), visit(revised[1])
    for query, key, words in [
        (spelled(first[120]), "120", f"It was given a new ID on request. Its ID was {spelled(first[120])}."),
        (spelled(first[299]), "299", "An earlier release gave it an ID that stays reserved for it."),
        (spelled(first[3]), "3", "It was retired when it left the catalog."),
        ("303", "303", "It is new."),
        ("3", "3", "It was retired when it left the catalog."),
        ("300", "300", "It was retired by an earlier release"),
        ("1", "1", "It was edited, and kept its ID. Its title was “Toy Story (1995)”."),
    ]:
        reader.search(query)
        reader.press("Enter")
        assert reader.one("#chosen-name").endswith(f"key {key}")
        assert words in reader.one("#chosen-past")
    reader.search('"story of a toy"')
    assert (reader.each("#results .key bdi"), reader.each("#results .gone .key bdi")) == (["303", "3"], ["3"])


@in_chromium_alone
def test_titles_are_searched_whole_and_without_punctuation_and_the_server_puts_them_first(visit, films):
    reader, finder = visit(films), Finder(sidmill.load(films))
    for query, keys in {
        "wall-e": ["12", "13"],
        "WALL E 2008": ["12"],
        "spiderman": ["14", "15"],
        "spider-man amelie": ["15"],
        "directors prince": ["9"],
        "heart": [],  # though "the Art" has its letters
        "zucchini": ["16"],
        "(.*": [],
    }.items():
        reader.search(query)
        assert reader.each("#results .key bdi") == keys
        assert {each["key"] for each in finder.search(query, 9)["matches"][: len(keys)]} == set(keys)


def test_the_search_takes_what_lookup_does_with_an_exact_key_first(visit, films):
    reader, release = visit(films), sidmill.load(films)
    a, b, c = release["1"]
    sid = f"<|sid_begin|><s_a_{a}><s_b_{b}><s_c_{c}><|sid_end|>"
    for text in [f"{a},{b}", f"{a}-{b}", f"{a} {b}", f"[{a}, {b}, {c}]", f'["<a_{a}>", "<b_{b}>"]', f"<a_{a}>", sid]:
        reader.search(text)
        expected = [each["key"] for each in Finder(release).under(text, 300)["matches"]]
        assert reader.each("#results .key bdi")[: len(expected)] == expected, text
    reader.search("1")
    assert reader.each("#results .key") == ["exact key 1", "key 10"]  # "Part 1", and not 1995 or the key 11
    for quoted in ['"Toy Story"', "“Toy Story”", "'Toy Story'"]:
        reader.search(quoted)
        assert reader.each("#results .key bdi") == ["1", "2"]
    reader.search("999,1")
    assert reader.one("#found") == "No ID starts with <a_999><b_1>"


@everywhere
def test_long_titles_and_whole_ids_can_be_read(visit, films):
    reader, release = visit(films), sidmill.load(films)
    reader.search("harry potter")
    assert sorted(reader.each("#results code")) == sorted(spelled(release[key]) for key in range(4, 12))
    assert len(set(reader.each("#results .title"))) == 8
    assert reader.each("#worst code") == [spelled(release[key]) for key in reader.each("#worst a")]
    assert not reader.cut("#results :is(.title, code, .key), #worst :is(span, code)")
    assert reader.js("document.documentElement.scrollWidth <= innerWidth")
    point_at_item(reader, int(np.argmax(reader.js("data.map.points[1]"))))
    assert reader.one("#tip", "e.getBoundingClientRect().bottom <= e.parentNode.getBoundingClientRect().bottom + 1")


@everywhere
def test_the_keyboard_reaches_the_map_and_walks_the_tree_in_one_tab_stop(visit, films):
    reader, stops = visit(films), []
    for _ in range(4):
        reader.press("Tab")
        stops.append(reader.js("document.activeElement.id || document.activeElement.role"))
    assert stops == ["map", "search", "treeitem", "slider"]

    reader.press("Shift+Tab", "ArrowDown", "ArrowRight", "ArrowRight")
    assert reader.one(":focus", "[e.ariaLevel, e.previousSibling.ariaExpanded]") == ["2", "true"]
    reader.press("ArrowLeft", "ArrowLeft", "Enter")
    assert reader.one(MARKED, "[e === document.activeElement, e === e.parentNode.children[1]]") == [True, True]

    reader.press("Escape", "Home", "ArrowUp", "Shift+Tab")
    visited = [reader.one("#tip code")]
    for key in ("ArrowRight", "ArrowLeft", "ArrowLeft"):
        reader.press(key)
        visited.append(reader.one("#tip code"))
    assert len(set(visited)) > 1
    assert visited[-1] in reader.one("#cursor")
    reader.press("Enter")
    assert reader.one(f"{MARKED}:focus code") == visited[-1]


@pytest.mark.parametrize(
    ("width", "scheme", "release", "view"),
    [(1280, "light", "films", "#q=toy&item=1"), (390, "dark", "regrouped", "#q=1")],
)
@in_chromium_alone
def test_axe_finds_no_fault(visit, browser, request, scheme, release, view):
    browser[0].emulate_media(color_scheme=scheme)
    assert visit(request.getfixturevalue(release), view).accessibility_faults() == []


@pytest.mark.parametrize("width", [390])
@in_chromium_alone
def test_prefix_columns_name_their_branches_and_changes_say_where_items_went(visit, regrouped):
    reader, release, toys = visit(regrouped), sidmill.load(regrouped), "Men's <toys>"

    def rows(table):
        return reader.each(f"{table} tbody tr", "[...e.children].map((cell) => cell.textContent)")

    assert rows("#sources") == [["embedding", "vector", "3", "75%"], ["price", "number", "1", "25%"]]
    assert [row[:2] for row in rows("#reasons")] == [["regrouped", "3"], ["reassigned", "1"]]
    old, new = spelled(release[18][:2]), spelled(release[0][:2])
    assert rows("#routes") == [[f"{old} EU › Tools", f"{new} EU › {toys}", "3", "regrouped"]]
    assert "Of the 4 that moved, 1 stayed in their branch and 3 left it." in reader.each("h3 + p")
    assert reader.each(".readout")[1] == f"<b_{release[0][1]}> {toys}: 82 items"
    assert not reader.cut("td")

    reader.click("#routes td:nth-child(2) a")
    reader.until("chosen !== undefined")
    assert reader.each(f"{MARKED} :is(.label, .count)") == [toys, "43 items"]
    assert set(reader.each('#tree [aria-level="1"] .label')) == {"EU", "US"}
    assert set(reader.each('#tree [aria-level="2"] .label')) == {"Tools", toys, "no category"}
    reader.search("tools")
    assert sorted(reader.each("#results .label")) == ["EU › Tools", "US › Tools"]


def test_markup_in_a_title_or_key_stays_text_everywhere(visit, marked_up):
    folder, markup = marked_up
    reader = visit(folder)
    for table in ("#worst", "#changes"):
        assert reader.each(f"{table} td")[:2] == [markup, markup]
    reader.click("#changes a")
    reader.until("chosen !== undefined")
    assert reader.each(f"{MARKED} :is(.title, bdi)") == [markup, markup]
    reader.search("</SCRIPT> zoe")
    assert (reader.one("#found"), reader.one("#results .title")) == ("1 item found", markup)
    assert reader.js("[window.ran, document.scripts.length, document.querySelectorAll('[onload]').length]") == [
        None,
        2,
        0,
    ]


@in_chromium_alone
def test_a_branch_is_named_by_what_sets_it_apart(visit, shop):
    release = sidmill.load(shop)
    code = np.bincount(release.ids[:, 0]).argmax()
    (thing,) = {["hammer", "lipstick", "chocolate", "guitar"][n % 4] for n in np.flatnonzero(release.ids[:, 0] == code)}
    reader = visit(shop, f"#id={code}")
    assert reader.each(f"{MARKED} :is(.label, .count)") == [thing, f"{(release.ids[:, 0] == code).sum()} items"]
    assert visit(shop, "#item=x").one("#lost") == "This page has no item with the key x."


@in_chromium_alone
def test_a_bare_matrix_of_any_shape_is_searched_by_key(visit, matrices):
    for folder in matrices:
        release = sidmill.load(folder)
        key = max(release, key=release.__getitem__)  # in a long branch, this one lies past the rows shown at first
        reader = visit(folder)
        reader.search(key)
        reader.press("Enter")
        assert reader.each(f"{MARKED} :is(code, bdi)") == [spelled(release[key]), key]
    reader = visit(matrices[1], "#id=0")
    assert reader.one(".more") == "Show 100 more"
    reader.press("End", "Enter")
    assert len(reader.each("#tree .item")) == 400


def test_a_branch_opens_and_closes_under_a_pointer_that_does_not_move(visit, films):
    reader = visit(films)
    left, top, *_ = reader.box("#tree > :nth-child(6)")
    for is_open in ("true", "false"):
        reader.page.mouse.click(left + 40, top + 8)
        assert reader.one(MARKED, "[e === tree.children[5], e.ariaExpanded]") == [True, is_open]
