import csv
import gzip
import io
import random

import numpy as np
import polars as pl
import pytest

from sidmill.catalog.interactions import read_interactions
from sidmill.errors import InputError
from sidmill.params.data import DataParams
from sidmill.tables import delimited, regular
from sidmill.tables.formats import read_table
from sidmill.tables.table import Layout
from tests.website import website

HEADER = "user_id,timestamp,item_id\n"
LAYOUT = Layout({"userid", "timestamp", "itemid"})


def day(number):
    return f'{HEADER}u{number},{1_600_000_000 + number},"a1"\nu0,{1_700_000_000 + number},b22\n'


def frame(number):
    return pl.read_csv(day(number).encode())


def saved(table, kind):
    getattr(table, f"write_{kind}")(buffer := io.BytesIO())
    return buffer.getvalue()


def rows(path):
    return read_table(path, LAYOUT).frame.collect().rows()


def read_log(path, **params):
    return read_interactions(DataParams(interactions=str(path), **params), pl.Series(["a1", "b2", "b22"]))


@pytest.fixture
def folder(tmp_path):
    def folder(files):
        for name, content in files.items():
            (path := tmp_path / "days" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / "days"

    return folder


def test_files_of_any_format_and_spelling_give_the_rows_of_one_file(folder, write):
    days = folder(
        {
            "day1.csv": day(1),
            "day2.CSV.gz": gzip.compress(day(2).encode()),
            "day3.tsv": frame(3).select(ITEM_ID="item_id", UserId="user_id", Timestamp="timestamp").write_csv(None),
            "day4.csv": HEADER,
            "day5.csv": HEADER.strip(),
            "day6.jsonl": frame(6).with_columns(coupon=1).write_ndjson(),
            "day10.parquet": saved(frame(10).with_columns(pl.col("timestamp").cast(float)), "parquet"),
            "day11.arrow": saved(frame(11), "ipc"),
            "day12.csv": day(12).replace("\n", "\r\n"),
        }
        | dict.fromkeys(["_SUCCESS", "README.txt", ".day1.csv.crc", "_temporary/a.csv", "~$day7.xlsx"], "")
    )
    whole = write("all.csv", pl.concat(map(frame, [1, 2, 3, 6, 10, 11, 12])).write_csv())
    assert rows(days) == rows(whole)
    table = read_table(days, LAYOUT)
    places = ["line 3 of day2.CSV.gz", "line 1 of day6.jsonl", "row 2 of day10.parquet", "line 2 of day12.csv"]
    assert [table.place(row) for row in (3, 6, 9, 12)] == places
    assert rows(days / "day1*.csv") == rows(days / "day1.csv") + rows(days / "day12.csv")


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_partitions_become_columns(kind, folder):
    hours = ["10", "3", "a%2Fb", "__HIVE_DEFAULT_PARTITION__"]
    days = folder({f"hour={hour}/part-0.{kind}": saved(frame(1).head(1), kind) for hour in hours})
    for path in (days, days / "hour=*", days / "**" / f"*.{kind}"):
        assert read_table(path, LAYOUT).sample("hour").to_list() == ["3", "10", "a/b"]


def test_matrices_are_stacked(folder, read):
    days = folder({"_SUCCESS": ""})
    for number in (2, 10):
        np.savez(days / f"{number}.npz", ids=[f"k{number}"], embeddings=np.full((1, 3), number, np.float32))
    catalog = read(days)
    assert (catalog.keys.to_list(), catalog.vectors.tolist()) == (["k2", "k10"], [[2] * 3, [10] * 3])


BROKEN = {
    "mid-row.csv": day(2)[:-10],
    "mid-quote.csv": day(2)[: day(2).index("a1")],
    "last-cell.csv": day(2)[:-2],  # b2 is an item too
    "in-header.csv": HEADER[:12],
    "no-bytes.csv": "",
    "no-bytes.parquet": "",
    "no-bytes.jsonl": "",
    "cut.csv.gz": gzip.compress(day(2).encode())[:-9],
    "cut.parquet": saved(frame(2), "parquet")[:-20],
    "cut.jsonl": frame(2).write_ndjson()[:-4],
    "no-user.csv": frame(2).drop("user_id").write_csv(),
    "no-time.parquet": saved(frame(2).drop("timestamp"), "parquet"),
    "no-item.jsonl": frame(2).drop("item_id").write_ndjson(),
    "packed.csv.zst": "x",
}


@pytest.mark.parametrize("name", BROKEN)
@pytest.mark.parametrize("number", [0, 2, 4])
def test_a_broken_file_among_good_ones_is_named(name, number, folder, refusal):
    days = folder({"1.csv": day(1), "3.csv": day(3), f"{number}-{name}": BROKEN[name]})
    assert f"{number}-{name}" in refusal(read_log, days, incomplete_rows="skip")


def test_a_writer_that_ends_no_file_in_a_line_break_is_fine(folder):
    assert len(rows(folder({f"{number}.csv": day(number).strip() for number in range(3)}))) == 6


def test_a_file_that_is_there_twice_or_no_file_at_all_is_refused(folder, refusal):
    days = folder({"1.csv": day(1), "1.csv.gz": gzip.compress(day(1).encode())})
    assert "1.csv.gz is there both packed and unpacked" in refusal(rows, days)
    assert "no files of tables" in refusal(rows, days / "*.parquet")


def test_polars_and_the_csv_module_give_the_same_table(folder, monkeypatch):
    def outcome(path):
        try:
            table = read_table(path, LAYOUT)
        except InputError as error:
            return str(error)
        return table.columns, table.frame.collect().rows(), [table.place(row) for row in range(table.height)]

    def text(separator):
        cells = ["a", "7", "", "", " ", " é ", "x,y", 'say "hi"', "NA", "#", "a;b\t", "\\", "\ufeff", "user_id"]
        dialect = {"quoting": rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), "lineterminator": rng.choice(ends)}
        writer = csv.writer(buffer := io.StringIO(), delimiter=separator, **dialect)
        writer.writerows([HEADER.strip().split(","), *(rng.choices(cells, k=3) for _ in range(rng.randrange(5)))])
        at, whole = rng.randrange(len(HEADER) + 7, len(HEADER) + 40), buffer.getvalue()
        return whole[:at] + rng.choice([""] * 14 + ['"', "\n", "\r", separator, "\0", HEADER]) + whole[at:]

    rng, ends, quick = random.Random(0), ["\n", "\n", "\r\n"], []
    monkeypatch.setattr(regular, "BLOCK_BYTES", 30)
    for _ in range(100):
        separator = rng.choice(",;\t")
        days = folder({f"{number}.csv": text(separator) for number in range(3)})
        monkeypatch.setattr(delimited, "split_files", lambda *_: None)
        careful = outcome(days)
        monkeypatch.setattr(delimited, "split_files", lambda *all: quick.append(regular.split_files(*all)) or quick[-1])
        assert outcome(days) == careful
    assert sum(map(bool, quick)) > 100


@pytest.mark.parametrize("header", [HEADER, ""])
def test_whole_files_never_reach_the_csv_module(header, folder, monkeypatch):
    days = folder({f"{number}.csv": day(number).replace(HEADER, header) for number in range(4)})
    monkeypatch.setattr(delimited, "split_rows", None)
    assert [row[0] for row in rows(days)[::2]] == ["u0", "u1", "u2", "u3"]


def test_a_backslash_before_a_quote_is_read_as_its_escape(write, read, refusal):
    titles = [r'"The \"Grey\" Heron"', r'"Frame 8\", oak"', r'"C:\new\\"']
    for rows, expected in [(titles, ['The "Grey" Heron', 'Frame 8", oak', "C:\\new\\"]), (titles[1:2], None)]:
        path = write("a.csv", "id,title\n" + "".join(f"{at},{title}\n" for at, title in enumerate(rows)))
        assert read(path).titles.to_list() == (expected or ['Frame 8", oak'])
    assert read(write("b.csv", 'id,title\n1,"C:\\dir\\"\n')).titles.to_list() == ["C:\\dir\\"]
    assert "line 3" in refusal(read, write("c.csv", f'id,title\n1,{titles[0]}\n2,"cut'))


@pytest.mark.parametrize("pattern", ["", "*.csv"])
def test_a_remote_folder_downloads_only_new_and_changed_files(pattern, tmp_path, monkeypatch, said, refusal):
    def serve(**versions):
        links = "".join(f'<a href="{name}.csv">{name}</a>' for name in versions).encode()
        site.pages["/days/"] = site.pages["/days"] = [(200, {"Content-Type": "text/html"}, links)]
        for name, number in versions.items():
            body = day(number).encode() if number else b""
            site.pages[f"/days/{name}.csv"] = [(200, {"ETag": str(number), "Content-Length": len(body)}, body)]
        said.clear()
        return [row[0] for row in rows(f"{site.url}/days/{pattern}")[::2]]

    monkeypatch.setenv("SIDMILL_CACHE", str(tmp_path))
    with website() as site:
        assert serve(a=1, b=2, c=3) == ["u1", "u2", "u3"]
        assert serve(a=1, b=4, d=5) == ["u1", "u4", "u5"]
        assert "copying 2 file(s)" in said.text
        assert serve(a=1, b=4, d=5) == ["u1", "u4", "u5"]
        assert "copying" not in said.text
        assert refusal(serve, a=1, e=0) == f"{site.url}/days/{pattern}: e.csv: the file is empty."
