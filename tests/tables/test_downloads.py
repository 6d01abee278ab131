"""The same six items and three histories, invented, in the shape of each public data set."""

import gzip
import json
import shlex
import zipfile
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow
import pytest

from sidmill.catalog.interactions import read_interactions
from sidmill.catalog.items import read_catalog
from sidmill.params import gather
from sidmill.params.data import DataParams

TITLES = ["Café noir", "Red fox, The", "Sea salt", "Old map", "Tin drum", "Wool hat"]
ITEMS = list(enumerate(TITLES))
HISTORIES = [[0, 1, 2, 3], [5, 3, 1], [4, 2, 0, 5, 1]]
START = 1_573_635_600  # 13 November 2019
# Newest first, so that only the times can give the order.
LOG = [(user, item, START + 86_400 * step) for user, seen in enumerate(HISTORIES) for step, item in enumerate(seen)][
    ::-1
]
MATRIX = np.arange(24, dtype=np.float32).reshape(6, 4) / 8


def lines(rows, mark=None):
    return "".join((mark.join(map(str, row)) if mark else row) + "\n" for row in rows)


def day(time, form="%Y-%m-%d"):
    return datetime.fromtimestamp(time, UTC).strftime(form)


def table(header, rows):
    return pl.DataFrame([list(map(str, row)) for row in rows], header.split(","), orient="row").write_csv()


def python2(record):
    return (
        "{" + ", ".join(f"u{name!r}: {'u' * isinstance(value, str)}{value!a}" for name, value in record.items()) + "}"
    )


def prefixes(seen):
    """RecBole's augmented rows: longest first, with histories cut to their last two items."""
    return [(" ".join(map(str, seen[:end][-2:])), seen[end]) for end in range(len(seen) - 1, 0, -1)]


PLAIN = table("item_id,title", ITEMS)
SHOP = "Handle,Title,Body (HTML),Vendor,Type,Tags,Option1 Value,Variant SKU,Variant Price"
FILES = {
    "meta_Beauty.json.gz": lines(
        repr({"asin": f"B{n}", "title": title, "salesRank": {"Beauty": 3}, "categories": [["A", "B"]], "price": 1.5})
        for n, title in ITEMS
    ),
    "reviews_Beauty_5.json.gz": lines(
        json.dumps(
            {
                "reviewerID": f"A{u}",
                "asin": f"B{n}",
                "helpful": [0, 1],
                "unixReviewTime": t,
                "reviewTime": day(t, "%m %d, %Y"),
            }
        )
        for u, n, t in LOG
    ),
    "meta_All_Beauty.json.gz": lines(
        json.dumps({"category": [], "description": ["Nice"], "title": title, "rank": [], "asin": f"B{n}"})
        for n, title in [*ITEMS, ITEMS[2]]
    ),
    "All_Beauty.csv": lines([(f"B{n}", f"A{u}XK3PQ7Z9", "5.0", t) for u, n, t in LOG], ","),
    "meta_All_Beauty.jsonl.gz": lines(
        json.dumps({"title": title, "features": [], "images": [{"hi_res": None}], "parent_asin": f"B{n}"})
        for n, title in ITEMS
    ),
    "All_Beauty.jsonl.gz": lines(
        json.dumps({"title": "Good", "asin": "B0", "parent_asin": f"B{n}", "user_id": f"A{u}", "timestamp": t * 1000})
        for u, n, t in LOG
    ),
    "steam_games.json.gz": lines(
        [
            *(python2({"app_name": title, "id": str(n), "early_access": False}) for n, title in ITEMS),
            python2({"title": "Tool", "price": 19.99}),
            python2({"app_name": TITLES[0], "id": "0", "tags": ["Calm"]}),
        ]
    ),
    "steam_reviews.json.gz": lines(
        python2(
            {"username": f"u{u} 😀", "product_id": str(n), "date": day(t), **({"user_id": "765"} if u == 1 else {})}
        )
        for u, n, t in LOG
    ),
    "u.item": lines([(n + 1, title, "01-Jan-1995", "", f"http://x/{n}", 0, n % 2) for n, title in ITEMS], "|"),
    "u.data": lines([(u + 1, n + 1, 3, t) for u, n, t in LOG], "\t"),
    "movies.dat": lines([(n + 1, title, ["Drama|War", "Comedy"][n % 2]) for n, title in ITEMS], "::"),
    "ratings.dat": lines([(u + 1, n + 1, 3, t) for u, n, t in LOG], "::"),
    "yelp_academic_dataset_business.json": lines(
        json.dumps({"business_id": f"b-{n}", "name": title, "attributes": {"WiFi": "u'no'"}, "categories": None})
        for n, title in ITEMS
    ),
    "yelp_academic_dataset_review.json": lines(
        json.dumps({"review_id": f"r{t}", "user_id": f"u{u}", "business_id": f"b-{n}", "date": day(t, "%F %T")})
        for u, n, t in LOG
    ),
    "news.tsv": lines(
        [
            (f"N{n}", "news", "us", title, '"So" says an actor, author, and so on', f"https://x/{n}", "[]", "[]")
            for n, title in ITEMS
        ],
        "\t",
    ),
    "behaviors.tsv": lines(
        [
            (
                10 * u + step,
                f"U{u}",
                day(START + step * 3600, "%m/%d/%Y %I:%M:%S %p"),
                f"N{seen[0]} N{seen[1]}",
                f"N4-0 N{n}-1",
            )
            for u, seen in enumerate(HISTORIES)
            for step, n in list(enumerate(seen[2:]))[::-1]
        ],
        "\t",
    ),
    "articles.csv": table(
        "article_id,product_code,prod_name,graphical_appearance_no,detail_desc",
        [(f"0{n}", 1, title, 7, "Soft") for n, title in ITEMS],
    ),
    "transactions_train.csv": table(
        "t_dat,customer_id,article_id,price,sales_channel_id", [(day(t), f"c{u}", f"0{n}", 0.1, 2) for u, n, t in LOG]
    ),
    "kuairand_video_captions.csv": table(
        "final_video_id,caption,show_cover_text,duration", [(n, title, "", 9) for n, title in ITEMS]
    ),
    "log_standard_4_08_to_4_21_pure.csv": table(
        "user_id,video_id,date,hourmin,time_ms,is_click,play_time_ms",
        [(u, n, 20220408, 1600, 1_649_408_076_860 + (t - START) // 100, 1, 5) for u, n, t in LOG]
        + [(0, 5, 20220408, 1600, 1_649_408_076_860, 0, 5)],
    ),
    "D.item": lines([("item_id:token", "title:token_seq"), *ITEMS], "\t"),
    "D.itememb": lines(
        [("iid:token", "item_emb:float_seq"), *((n, " ".join(map(str, MATRIX[n]))) for n in range(6))], "\t"
    ),
    "D.train.inter": lines(
        [("user_id:token", "item_id_list:token_seq", "item_id:token")]
        + [(u, *row) for u, seen in enumerate(HISTORIES) for row in prefixes(seen)],
        "\t",
    ),
    "items.csv": PLAIN,
    "histories.txt": lines([(u + 1, *seen) for u, seen in enumerate(HISTORIES)], " "),
    "products_export.csv": table(
        SHOP,
        [
            row
            for n, title in ITEMS
            for row in [
                (f"p-{n}", title, "<p>Soft</p>", "Acme", "Hat", "new", "S", "s", 5),
                (f"p-{n}", *[""] * 5, "L", "l", 6),
            ]
        ],
    ),
}
COMMANDS = [
    shlex.split(line.split("`")[1].replace("\\|", "|"))
    for line in (Path(__file__).parents[2] / "docs/inputs.md").read_text().splitlines()
    if line.startswith("|") and "| `sidmill fit " in line and line.count("`") == 2
]


def histories(frame):
    return sorted(frame.events.group_by("user", maintain_order=True).agg("item")["item"].to_list())


@pytest.fixture(scope="module")
def downloads(tmp_path_factory):
    folder = tmp_path_factory.mktemp("downloads")
    for name, text in FILES.items():
        content = text.encode("latin-1" if name in ("u.item", "movies.dat") else "utf-8")
        (folder / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    (folder / "dataset").mkdir()
    (folder / "dataset/state.json").write_text(json.dumps({"_data_files": [{"filename": f"{n}.arrow"} for n in "ba"]}))
    for name, rows in {"b": ITEMS[:4], "a": ITEMS[4:]}.items():
        part = pyarrow.table(list(zip(*rows, strict=True)), ["item_id", "title"])
        with pyarrow.ipc.new_stream(folder / f"dataset/{name}.arrow", part.schema) as stream:
            stream.write(part)
    np.savez(folder / "vectors.npz", ids=list("abcdef"), embeddings=MATRIX)
    np.hstack([np.full((6, 1), 4, np.int32).view(np.float32), MATRIX]).tofile(folder / "base.fvecs")
    return folder


def test_the_manual_has_a_command_for_each_download():
    assert {word for command in COMMANDS for word in command} >= set(FILES)


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[2])
def test_each_command_in_the_manual_reads_its_download(command, downloads, monkeypatch):
    monkeypatch.chdir(downloads)
    options = list(zip(command[3::2], command[4::2], strict=True))
    given = gather(None, [value for flag, value in options if flag == "--set"]).values.get("data", {})
    params = DataParams(path=command[2], interactions=dict(options).get("--interactions"), **given)
    catalog = read_catalog(params)
    if catalog.texts is None:
        assert np.array_equal(catalog.vectors, MATRIX)
    else:
        assert catalog.titles.to_list() == TITLES
    if params.interactions:
        assert histories(read_interactions(params, catalog)) == sorted(HISTORIES)


@pytest.mark.parametrize(
    ("name", "params", "key", "text"),
    [
        ("products_export.csv", {}, "p-0", "Café noir. Soft. Acme. Hat. new"),
        ("articles.csv", {}, "00", "Café noir. Soft"),
        ("meta_Beauty.json.gz", {}, "B0", "Café noir. A, B"),
        ("u.item", {"encoding": "latin-1"}, "1", "Café noir"),
        ("movies.dat", {"encoding": "latin-1"}, "1", "Café noir. Drama|War"),
        ("news.tsv", {}, "N0", "Café noir"),
    ],
)
def test_keys_and_text_are_found_with_no_columns_named(name, params, key, text, downloads, read):
    catalog = read(downloads / name, **params)
    assert (len(catalog), catalog.keys[0], catalog.texts[0]) == (6, key, text)


def test_a_first_row_of_data_is_never_taken_for_a_header(downloads, read, refusal):
    message = refusal(read, downloads / "news.tsv", key_column="N0", text_columns="Café noir")
    assert "line 1 is data" in message
    assert "data.columns" in message
    assert "line 1 is a header" in refusal(read, downloads / "items.csv", columns=["id", "name"])


def test_a_file_is_read_inside_its_archive(tmp_path, read, refusal):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("shop/items.csv", PLAIN)
    assert "zip://" in refusal(read, tmp_path / "all.zip")
    assert read(f"zip://shop/items.csv::{tmp_path}/all.zip").texts.to_list() == TITLES


def test_a_data_set_of_several_splits_asks_for_one(downloads, tmp_path, read, refusal):
    for split in ("train", "test"):
        (tmp_path / split).mkdir()
        for file in (downloads / "dataset").iterdir():
            (tmp_path / split / file.name).write_bytes(file.read_bytes())
    assert '"test", "train"' in refusal(read, tmp_path)


@pytest.fixture(scope="module")
def bucket():
    """A real S3 server on loopback."""
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            patch.setenv(name, "testing")
        for name in ("AWS_PROFILE", "AWS_ENDPOINT_URL_S3", "FSSPEC_S3_ENDPOINT_URL"):
            patch.delenv(name, raising=False)
        patch.setenv("NO_PROXY", "127.0.0.1")
        system = pytest.importorskip("s3fs").S3FileSystem(skip_instance_cache=True)
        system.mkdir("shop")
        yield system
    server.stop()


def test_inputs_on_s3_are_copied_once_and_again_when_they_change(bucket, downloads, read, refusal, said):
    bucket.put(str(downloads / "dataset"), "shop/dataset", recursive=True)
    bucket.pipe("shop/log.txt.gz", gzip.compress(FILES["histories.txt"].encode()))
    params = DataParams(path="s3://shop/dataset", interactions="s3://shop/log.txt.gz")
    assert histories(read_interactions(params, read_catalog(params))) == sorted(HISTORIES)
    assert read_catalog(params).texts.to_list() == TITLES
    assert said.text.count("copying") == 2

    for title in ("Up", "In"):
        bucket.pipe("shop/items.csv", f"id,title\n1,{title}\n".encode())
        assert read("s3://shop/items.csv").texts.to_list() == [title]
    bucket.pipe("shop/items.csv", b"id,title\n,Up\n2,In\n")
    assert refusal(read, "s3://shop/items.csv").startswith("s3://shop/items.csv, line 2:")
    assert refusal(read, "s3://shop/gone.csv") == "s3://shop/gone.csv: no such file."
    assert "cannot be read" in refusal(read, "nowhere://shop/items.csv")
