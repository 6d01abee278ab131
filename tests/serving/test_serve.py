import json
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from urllib.parse import quote

import httpx
import polars as pl
import pytest
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families

import sidmill
from sidmill.errors import InputError
from sidmill.serving import middleware
from sidmill.serving.app import create_app
from sidmill.serving.following import Follower
from sidmill.serving.server import listen
from sidmill.tracking import registry
from sidmill.tracking.store import Store


def promote(link, folder):
    draft = link.with_name("draft")
    draft.symlink_to(folder)
    draft.replace(link)


def index_of(folder):
    return json.loads((folder / "index.json").read_bytes())


@pytest.fixture(scope="module")
def client(releases):
    return TestClient(create_app(Follower(releases[0]), {"testserver"}))


def test_any_key_can_be_looked_up(client, releases):
    for key in ("007", "a/b c?é"):
        assert client.get(f"/items/{quote(key, safe='')}").json()["id"] == index_of(releases[0])[key]


def test_a_search_gives_the_exact_key_first_and_takes_any_text(client):
    def keys(query, **more):
        return [each["key"] for each in client.post("/search", json={"text": query, **more}).json()["matches"]]

    assert keys("sku-7", limit=3) == ["sku-7", "sku-70", "sku-71"]
    assert keys("ITEM, 7")[0] == "sku-7"
    assert keys("sku-7", limit=2, exclude=["sku-7", "sku-70"]) == ["sku-71", "sku-72"]
    assert keys("sku-7", among=["sku-8", "007"]) == ["sku-8"]
    assert keys("a/b c?é")[0] == "a/b c?é"
    assert [keys(query) for query in ("", '"', "\\p{L}+ [", "\0", "ﷺ" * 100_000)] == [[]] * 5


def test_a_search_follows_the_stock_and_the_release_with_no_recommender(releases, named, tmp_path):
    promote(tmp_path / "champion", releases[0])
    (stock := tmp_path / "stock.csv").write_text("sku,in_stock\nsku-1,yes\nsku-2,yes\nsku-3,no\n")
    follower = Follower(tmp_path / "champion", catalog=stock)
    client = TestClient(create_app(follower))

    def after_a_look():
        follower.look()
        reply = client.post("/search", json={"text": "sku", "where": {"in_stock": True}})
        return {each["key"] for each in reply.json()["matches"]}

    assert after_a_look() == {"sku-2"}
    stock.write_text("sku,in_stock\nsku-1,yes\nsku-3,yes\nsku-70,yes\n")
    assert after_a_look() == {"sku-3", "sku-70"}
    promote(tmp_path / "champion", named)
    assert after_a_look() == {"sku-1", "sku-3"}


def test_a_server_that_lacks_the_encoder_searches_by_keywords_until_it_has_it(fit, small_encoder, tmp_path):
    folder = shutil.copytree(small_encoder, tmp_path / "encoder")
    items = pl.DataFrame({"key": [*"123456"], "title": [*"abcdef"]})
    fit(items, {"encoder.name": str(folder), "model.codebook_sizes": [2, 4]}).save(tmp_path / "release")
    folder.rename(tmp_path / "away")
    client = TestClient(create_app(Follower(tmp_path / "release")))

    def matches():
        found = client.post("/search", json={"text": "c"}).json()["matches"]
        return found[0]["key"], found[0]["similarity"] is not None

    assert matches() == ("3", False)
    (tmp_path / "away").rename(folder)
    assert client.post("/encode", json={"texts": ["c"]}).status_code == 200
    assert matches() == ("3", True)


def test_the_pages_of_a_prefix_hold_each_of_its_items_once(client, releases):
    first = index_of(releases[0])["007"][0]
    pages = [client.get(f"/ids/{first}?limit=7&offset={offset}").json() for offset in range(0, 80, 7)]
    expected = sorted(key for key, tokens in index_of(releases[0]).items() if tokens[0] == first)
    assert sorted(match["key"] for page in pages for match in page["matches"]) == expected


def test_encoding_gives_the_releases_codes_and_the_item_that_has_them(client, releases, vectors):
    release = sidmill.load(releases[0])
    results = client.post("/encode", json={"vectors": [*vectors.tolist(), [9] * 8]}).json()["results"]
    assert [result["codes"] for result in results] == release.encode([*vectors.tolist(), [9] * 8]).tolist()
    owners = {release[key]: key for key in release}
    assert [result["key"] for result in results] == [owners.get(tuple(result["codes"])) for result in results]


def test_a_catalogs_text_encodes_to_its_item(worded):
    reply = TestClient(create_app(Follower(worded))).post("/encode", json={"texts": ["<b>Green</b> tea"]})
    assert reply.json()["results"][0]["codes"][0] == sidmill.load(worded)["tea"][0]


def test_the_schema_describes_the_replies_and_no_page_loads_from_elsewhere(client):
    schema = client.get("/openapi.json").json()
    probes = {"/health", "/ready", "/metrics"}
    assert set(schema["paths"]) == {"/items/{key}", "/ids/{tokens}", "/search", "/encode", "/recommend", *probes}
    models, branch = (
        schema["components"]["schemas"],
        client.get(f"/ids/{client.get('/items/007').json()['codes'][0]}").json(),
    )
    for model, reply in [
        ("OneItem", client.get("/items/007").json()),
        ("Branch", branch),
        ("Item", branch["matches"][0]),
        ("Match", client.post("/search", json={"text": "007"}).json()["matches"][0]),
        ("Health", client.get("/health").json()),
        ("Encoding", client.post("/encode", json={"vectors": [[0] * 8]}).json()["results"][0]),
    ]:
        assert set(reply) == set(models[model]["required"])
    assert client.get("/docs").status_code == 404


JSON = {"content-type": "application/json"}


@pytest.mark.parametrize(
    ("path", "options", "status", "words"),
    [
        ("/items/nobody", {}, 404, 'no item "nobody"'),
        ("/ids/4", {}, 422, "<a_0> to <a_3>"),
        ("/ids/0?limit=1001", {}, 422, "limit"),
        ("/search", {"json": {"text": "a" * 100_001}}, 422, "limit of 100,000"),
        ("/search", {"content": b'{"text": "\\ud800"}', "headers": JSON}, 422, "nicode"),
        ("/search", {"json": {"text": "item", "where": {"in_stock": True}}}, 422, "--catalog"),
        ("/nowhere", {}, 404, "openapi.json"),
        ("/health", {"headers": {"host": "elsewhere.example"}}, 421, "localhost"),
        ("/encode", {"json": {}}, 422, 'either "texts" or "vectors"'),
        ("/encode", {"json": {"vectors": [[1, 2]]}}, 422, "2 dimensions"),
        ("/encode", {"json": {"vectors": [[0] * 8, [0]]}}, 422, "differ in length"),
        ("/encode", {"json": {"vectors": [[]]}}, 422, "shape"),
        ("/encode", {"json": {"vectors": [[1e300] * 8]}}, 422, "too large"),
        ("/encode", {"json": {"vectors": [[0] * 8] * 257}}, 422, "at most 256"),
        ("/encode", {"json": {"texts": ["hammer"]}}, 422, "made from vectors"),
        ("/encode", {"json": {"texts": ["a" * 100_001]}}, 422, "limit of 100,000"),
        ("/encode", {"content": b'{"texts": ["\\ud800"]}', "headers": JSON}, 422, "nicode"),
        ("/encode", {"content": b'{"vectors": [[NaN]]}', "headers": JSON}, 422, "finite"),
        ("/encode", {"content": b'{"vectors": ', "headers": JSON}, 422, "JSON"),
        ("/encode", {"data": {"texts": "hammer"}}, 422, "Content-Type: application/json"),
        ("/encode", {"json": {"vectors": [[]] * 100_000}}, 413, "100,000 lists"),
        ("/encode", {"json": {"vectors": [[0] * 2**21]}}, 413, "1,048,576 values"),
        ("/encode", {"json": dict.fromkeys(range(20_000))}, 422, "Extra inputs"),
        ("/encode", {"content": bytes(8 * 2**20 + 1), "headers": JSON}, 413, "8 MiB"),
        ("/encode", {"content": iter([bytes(2**20)] * 9), "headers": JSON}, 413, "8 MiB"),
    ],
)
def test_a_refusal_names_its_cause_and_the_release(client, releases, path, options, status, words):
    reply = client.request("POST" if path in ("/encode", "/search") else "GET", path, **options)
    assert (reply.status_code, words in reply.json()["error"]) == (status, True), reply.text
    assert reply.json()["release"] == reply.headers["sidmill-release"] == sidmill.load(releases[0]).name


def test_a_damaged_release_is_passed_over_until_it_is_whole(releases, tmp_path):
    old, new = (sidmill.load(folder).name for folder in releases)
    mixed, link = shutil.copytree(releases[1], tmp_path / "mixed"), tmp_path / "champion"
    shutil.copy(releases[0] / "ids.parquet", mixed)
    with pytest.raises(InputError, match="another release"):
        Follower(mixed)
    promote(link, releases[0])
    follower = Follower(link)
    client = TestClient(create_app(follower))
    for target, cause in [(tmp_path / "gone", "not a release"), (mixed, "ids.parquet")]:
        promote(link, target)
        follower.look()
        health = client.get("/health").json()
        assert (health["release"], cause in health["refused"]) == (old, True)
    shutil.copy(releases[1] / "ids.parquet", mixed)
    follower.look()
    health = client.get("/health").json()
    assert (health["release"], health["refused"]) == (new, None)


def test_a_port_in_use_is_refused_in_one_line(releases, run):
    with listen("127.0.0.1", 0) as taken, pytest.raises(InputError, match=r"in use\. Choose another --port"):
        run("serve", releases[0], "--port", taken.getsockname()[1])


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "0", "", "192.0.2.7", "shop.example"])
def test_off_loopback_it_starts_only_with_a_token_or_the_flag(releases, run, host, monkeypatch):
    def refuse_to_bind(address, family):
        raise OSError("it came to binding")

    resolve = socket.getaddrinfo
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda name, *rest: resolve(name.replace("shop.example", "192.0.2.7"), *rest)
    )
    monkeypatch.setattr(socket, "create_server", refuse_to_bind)
    monkeypatch.delenv("SIDMILL_TOKEN", raising=False)
    with pytest.raises(InputError, match="Set SIDMILL_TOKEN, or give --no-token"):
        run("serve", releases[0], "--host", host)
    with pytest.raises(InputError, match="it came to binding"):
        run("serve", releases[0], "--host", host, "--no-token")
    monkeypatch.setenv("SIDMILL_TOKEN", "sesame")
    with pytest.raises(InputError, match="it came to binding"):
        run("serve", releases[0], "--host", host)


def test_no_request_fails_or_mixes_releases_through_a_swap(releases, vectors, tmp_path):
    loaded = {release.name: release for release in map(sidmill.load, releases)}
    codes = {name: release.encode(vectors[0]).tolist() for name, release in loaded.items()}
    link, started = tmp_path / "champion", threading.Barrier(5, timeout=120)
    promote(link, releases[0])

    def ask_until_the_swap(url):
        """The releases that answered, in order."""
        names, give_up = [], time.monotonic() + 120
        with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
            while names.count(list(loaded)[1]) < 20 and time.monotonic() < give_up:
                item = client.get("/items/007").raise_for_status().json()
                assert tuple(item["codes"]) == loaded[item["release"]]["007"]
                encoded = client.post("/encode", json={"vectors": [vectors[0].tolist()]}).raise_for_status().json()
                assert encoded["results"][0]["codes"] == codes[encoded["release"]]
                names += [item["release"], encoded["release"]]
                if len(names) == 20:
                    started.wait()
        return names

    command = [sys.executable, "-m", "sidmill", "serve", link, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+", server.stderr.readline())[0]
            with ThreadPoolExecutor(4) as pool:
                askers = [pool.submit(ask_until_the_swap, url) for _ in range(4)]
                started.wait()
                promote(link, releases[1])
                for asker in askers:
                    assert asker.result() == sorted(asker.result(), key=list(loaded).index)
                    assert set(asker.result()) == set(loaded)
            server.send_signal(signal.SIGINT)
            assert server.wait(60) == 0
            assert "Traceback" not in server.stderr.read()
        finally:
            server.kill()


def test_the_address_opens_on_a_page_of_the_routes(client):
    page = client.get("/")
    assert page.headers["content-type"].startswith("text/html")
    assert all(
        words in page.text for words in ("GET /items/{key}", "POST /encode", "<code>texts</code>", "&lt;a_12&gt;")
    )


def test_a_token_guards_all_but_the_probes_and_prometheus_counts_by_route(releases):
    client = TestClient(create_app(Follower(releases[0]), token="sesame"))
    assert [client.get(path).status_code for path in ("/health", "/items/007", "/metrics")] == [200, 401, 401]
    assert client.get("/items/007", headers={"authorization": "Bearer sesam"}).status_code == 401
    client.headers["authorization"] = "Bearer sesame"
    assert [client.get(f"/items/{key}").status_code for key in ("007", "sku-2", "nobody")] == [200, 200, 404]
    samples = [
        each for family in text_string_to_metric_families(client.get("/metrics").text) for each in family.samples
    ]
    counts = {tuple(each.labels.values()): each.value for each in samples if each.name == "sidmill_requests_total"}
    assert counts == {
        ("/health", "200"): 1,
        ("other", "401"): 3,
        ("/items/{key:path}", "200"): 2,
        ("/items/{key:path}", "404"): 1,
    }
    (items,) = [each for each in samples if each.name == "sidmill_items"]
    assert (items.labels["release"], items.value) == (sidmill.load(releases[0]).name, 80)


def test_large_requests_take_turns_and_small_ones_pass_them(releases, monkeypatch):
    follower, entered, go_on = Follower(releases[0]), threading.Semaphore(0), threading.Event()
    encode, inside = follower.served.finder.encode, []

    def held(texts, vectors, prefixes):
        if len(vectors) > 1:
            inside.append(go_on.is_set())
            entered.release()
            go_on.wait(120)
        return encode(texts, vectors, prefixes)

    monkeypatch.setattr(follower.served.finder, "encode", held)
    monkeypatch.setattr("sidmill.serving.app.QUICK_WORK", follower.served.finder.release.tokenizer.work)  # one vector
    large = json.dumps({"vectors": [[0] * 8] * 2}) + " " * 2**19
    with TestClient(create_app(follower)) as client, ThreadPoolExecutor(3) as pool:
        replies = [pool.submit(client.post, "/encode", content=large, headers=JSON) for _ in range(3)]
        assert entered.acquire(timeout=120)
        assert client.post("/encode", json={"vectors": [[0] * 8]}).is_success and client.get("/health").is_success
        go_on.set()
        assert [reply.result().status_code for reply in replies] == [200] * 3
    assert inside == [False, True, True]


def test_few_requests_are_worked_on_at_once_and_only_so_many_wait(releases, monkeypatch):
    follower, entered, go_on = Follower(releases[0]), threading.Semaphore(0), threading.Event()
    encode, inside = follower.served.finder.encode, []

    def held(*arguments):
        inside.append(go_on.is_set())
        entered.release()
        go_on.wait(120)
        return encode(*arguments)

    monkeypatch.setattr(follower.served.finder, "encode", held)
    monkeypatch.setattr("sidmill.serving.app.QUICK_WORK", 0)
    monkeypatch.setattr(middleware, "MAX_WAITING_BYTES", 7.5 * middleware.BYTES_PER_REQUEST)
    with TestClient(app := create_app(follower)) as client, ThreadPoolExecutor(8) as pool:
        replies = [pool.submit(client.post, "/encode", json={"vectors": [[0] * 8]}) for _ in range(8)]
        refused = next(as_completed(replies)).result()
        assert all(entered.acquire(timeout=120) for _ in range(4))
        answered = client.get("/health").is_success and client.get("/items/007").is_success
        go_on.set()
        assert sorted(reply.result().status_code for reply in replies) == [200] * 7 + [503]
    assert answered and refused.headers["retry-after"] == "5"
    assert inside == [False] * 4 + [True] * 3 and app.waiting_bytes == 0


def test_an_alias_in_mlflow_is_followed_through_an_outage(releases, empty_mlflow_project, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(empty_mlflow_project, tmp_path / "project"))
    monkeypatch.setattr("sidmill.serving.following.SECONDS_BETWEEN_REGISTRY_LOOKS", 0)
    store, address = Store(Path(), "shop"), Path("models:/shop@champion")
    with pytest.raises(InputError, match="no such model or alias"):
        Follower(address, scratch=tmp_path)
    versions = [
        registry.register(store, store.ensure_run("a"), registry.Model(each, "tokenizer"), "m") for each in releases
    ]
    registry.set_alias(store, "champion", versions[0])
    follower = Follower(address, scratch=tmp_path)
    registry.set_alias(store, "champion", versions[1])
    Path("mlartifacts").rename("away")
    follower.look()
    assert (follower.served.finder.release.name, bool(follower.refused)) == (sidmill.load(releases[0]).name, True)
    Path("away").rename("mlartifacts")
    follower.look()
    assert (follower.served.finder.release.name, follower.refused) == (sidmill.load(releases[1]).name, None)
