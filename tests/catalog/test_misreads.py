"""Files that could pass for something that they are not."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
import xlsxwriter
from safetensors.numpy import save_file

from sidmill.catalog.interactions import read_interactions
from sidmill.catalog.items import ReadOptions, read_catalog
from sidmill.catalog.rules import FIRST
from sidmill.params.data import DataParams

MATRIX = np.array([[0.5, -1, 0.25], [0, 2, 0.125]], np.float32)
KEYS = pl.Series(["1", "2", "3", "4", "a b"])


@pytest.fixture
def log(write):
    """Each user's keys in order, as read from a file's text."""

    def log(text, name="log.csv", **params):
        frame = read_interactions(DataParams(interactions=str(write(name, text)), **params), KEYS).events
        return [
            "".join(KEYS.gather(rows)) for (_, rows) in frame.group_by("user", maintain_order=True).agg("item").rows()
        ]

    return log


KEYED = {
    "a.npz": lambda path: np.savez(path, item_ids=[70, 9], emb=MATRIX, labels=[1, 1]),
    "bytes.npz": lambda path: np.savez(path, keys=[b"70", b"9"], x=MATRIX),
    "column.npz": lambda path: np.savez(path, ids=[[70], [9]], x=MATRIX),
    "a.pt": lambda path: torch.save({"ids": ["70", "9"], "embeddings": torch.tensor(MATRIX)}, path),
    "by key.pt": lambda path: torch.save(dict(zip([70, 9], torch.tensor(MATRIX), strict=True)), path),
    "a.safetensors": lambda path: save_file({"asin": np.array([70, 9]), "x": MATRIX}, path),
    "notes.safetensors": lambda path: save_file({"x": MATRIX}, path, {"ids": '["70", "9"]'}),
    "by key.json": lambda path: path.write_text(json.dumps(dict(zip([70, 9], MATRIX.tolist(), strict=True)))),
    "features.json": lambda path: path.write_text(
        '[{"id": 70, "features": [0.5, -1, 0.25]}, {"id": 9, "features": [0, 2, 0.125]}]'
    ),
    "commas.csv": lambda path: path.write_text("id;embedding\n70;0,5 -1 0,25\n9;0 2 0,125\n"),
    "printed.csv": lambda path: pd.DataFrame({"id": [70, 9], "content": list(torch.tensor(MATRIX))}).to_csv(path),
    "scalars.csv": lambda path: pd.DataFrame({"id": [70, 9], "x": [str(list(row)) for row in MATRIX]}).to_csv(path),
    "wide.csv": lambda path: pd.DataFrame(MATRIX, pd.Index([70, 9], name="id")).to_csv(path),
    "glove.vec": lambda path: path.write_text("70 0.5 -1 0.25\n9 0 2 0.125\n"),
    "a.arrow": lambda path: pl.DataFrame({"id": [70, 9], "x": MATRIX}).write_ipc(path),
}


@pytest.mark.parametrize("name", KEYED)
def test_vectors_keep_the_keys_that_lie_beside_them(name, tmp_path, read):
    KEYED[name](tmp_path / name)
    catalog = read(tmp_path / name)
    assert (catalog.keys.to_list(), catalog.vectors.tolist()) == (["70", "9"], MATRIX.tolist())
    assert not catalog.positional


def test_what_may_be_keys_beside_a_matrix_is_not_passed_over(tmp_path, read, refusal):
    np.savez(tmp_path / "a.npz", x=MATRIX, refs=[70, 9])
    assert "data.key_column" in refusal(read, tmp_path / "a.npz")
    assert read(tmp_path / "a.npz", key_column="refs").keys.to_list() == ["70", "9"]
    np.savez(tmp_path / "a.npz", x=MATRIX, ids=[70])
    assert '"ids" has 1 values' in refusal(read, tmp_path / "a.npz")
    torch.save({"x": torch.tensor(MATRIX), "item2row": {"9": 1, "70": 0}}, tmp_path / "a.pt")
    assert "data.key_column" in refusal(read, tmp_path / "a.pt")
    assert read(tmp_path / "a.pt", key_column="item2row").keys.to_list() == ["70", "9"]


def test_a_header_is_told_from_data_by_the_rows_below_it(write, read, refusal):
    path = write("a.csv", "col1,col2\nab1,Hat\ncd2,Cap\n")
    assert read(path, key_column="col1", text_columns="col2").keys.to_list() == ["ab1", "cd2"]
    path = write("a.csv", "red-hat,Red hat\nblue-cap,Blue cap\n")
    assert read(path).keys.to_list() == ["red-hat", "blue-cap"]
    assert "no header" in refusal(read, path, key_column="red-hat")
    np.savetxt(path, MATRIX)
    assert read(path).vectors.tolist() == MATRIX.tolist()


@pytest.mark.parametrize(
    ("given", "keys"),
    [
        (pd.DataFrame({"id": [70, 9], "embedding": list(MATRIX)}), None),
        (pd.DataFrame(MATRIX, index=["70", "9"]), None),
        (pd.DataFrame(MATRIX).assign(item_id=[70, 9]), None),
        (pl.LazyFrame({"id": [70, 9], "x": MATRIX}), None),
        (pl.DataFrame({"id": [70, 9], "x": MATRIX}).to_arrow(), None),
        ({"id": [70, 9], "embedding": MATRIX}, None),
        (MATRIX, pd.Series([70, 9])),
        (torch.tensor(MATRIX), ["70", "9"]),
    ],
)
def test_python_gives_tables_or_vectors_with_their_keys(given, keys):
    catalog = read_catalog(DataParams(), given, keys)
    assert (catalog.keys.to_list(), catalog.vectors.tolist()) == (["70", "9"], MATRIX.tolist())


def test_a_frame_of_nothing_but_numbers_is_still_a_bare_matrix():
    catalog = read_catalog(DataParams(), pd.DataFrame(MATRIX, columns=["x", "y", "z"]))
    assert (catalog.positional, catalog.vectors.tolist()) == (True, MATRIX.tolist())


@pytest.mark.parametrize("convert", [pl.DataFrame, pd.DataFrame, lambda columns: pl.DataFrame(columns).to_arrow()])
def test_python_gives_interactions_as_a_table(convert):
    table = convert({"user": [5, 5, 6], "item": [3, 1, 2], "time": [9, 8, 7]})
    assert read_interactions(DataParams(), KEYS, table).events.drop("order").rows() == [(0, 0, 8), (0, 2, 9), (1, 1, 7)]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        (
            "null.jsonl",
            '{"id":1,"embedding":[0.1,null,0.3]}\n{"id":2,"embedding":[null,0.2,0.3]}',
            "line 1: the vector",
        ),
        ("gap.csv", 'id,embedding\n1,"0.1,,0.3"\n', "line 2: the vector"),
        ("spark.csv", 'id,embedding\n1,"(8,[1,5],[0.5,0.25])"\n', "sparse"),
        ("spark features.csv", 'id,features\n1,"(8,[1,5],[0.5,0.25])"\n', "sparse"),
        ("spark.jsonl", '{"id":1,"vector":{"size":8,"indices":[1,5],"values":[0.5,0.25]}}', "sparse"),
        ("commas.csv", "id;embedding\n1;0,5,-0,25,0,05\n", "commas both in numbers and between"),
        ("numbered categories.csv", "id,category\n1,17\n2,4\n", "no text or vector column"),
        ("inner keys.json", '{"0": {"asin": "B7", "title": "Up"}}', 'to "entry_key" or to "asin"'),
    ],
)
def test_a_catalog_that_reads_two_ways_is_refused(name, text, cause, write, read, refusal):
    assert cause in refusal(read, write(name, text))


def test_keys_inside_a_json_object_are_chosen_by_a_param(write, read):
    path = write("a.json", '{"0": {"asin": "B7", "title": "Up"}}')
    assert [read(path, key_column=name).keys[0] for name in ("asin", "entry_key")] == ["B7", "0"]
    assert read(write("a.json", pd.DataFrame({"asin": ["B7"], "title": ["Up"]}).to_json())).keys.to_list() == ["B7"]


def test_a_workbook_gives_keys_as_its_number_format_shows_them(tmp_path, read):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_row("B2", ["sku", "title"])
        for row, code in enumerate(["00000", '"S-"000', "00\\-00", "#,##0", "0.00"], 2):
            sheet.write(row, 1, 40 + row, book.add_format({"num_format": code}))
            sheet.write(row, 2, "Hat")
    assert read(tmp_path / "a.xlsx").keys.to_list() == ["00042", "S-043", "00-44", "45", "46"]


def test_lists_printed_as_text_read_as_lists(write, read):
    frame = pd.DataFrame(
        {"id": [1, 2, 3], "title": ["[REC]", "Up", "It"], "tags": [["it's", "é\n"], [], [["a"], ["b"]]]}
    )
    assert read(write("a.csv", frame.to_csv())).texts.to_list() == ["[REC]. it's, é", "Up", "It. a, b"]


def test_the_first_releases_rules_give_the_text_and_keys_that_they_had(write):
    path = write("a.csv", "id,title,vendor,category,tags\n1,Up,Acme,7,['a']\n")
    assert read_catalog(DataParams(path=str(path))).texts[0] == "Up. Acme. a"
    assert read_catalog(DataParams(path=str(path)), options=ReadOptions(rules=FIRST)).texts[0] == "Up. 7. ['a']"


def test_rows_of_one_key_fold_if_they_agree_and_otherwise_need_a_param(write, read, refusal, said):
    assert read(write("a.csv", "id,title,size\n1,,S\n2,Up,S\n1,Hat,M\n2,Up,L\n")).texts.to_list() == ["Up", "Hat"]
    assert "skipped 2 row(s) that repeat a key and add nothing" in said.text
    path = write("a.csv", "id,title\n1,Old\n2,Up\n1,New\n")
    assert "data.repeated_keys" in refusal(read, path)
    assert read(path, repeated_keys="first").texts.to_list() == ["Old", "Up"]
    assert read(path, repeated_keys="last").texts.to_list() == ["Up", "New"]


def test_skipped_rows_leave_parquet_vectors_in_step_with_their_keys(tmp_path, read):
    rows = {"id": ["70", None, "70", "9"], "x": [MATRIX[0], MATRIX[1], None, MATRIX[1]]}
    pd.DataFrame(rows).to_parquet(tmp_path / "a.parquet")
    catalog = read(tmp_path / "a.parquet", incomplete_rows="skip")
    assert (catalog.keys.to_list(), catalog.vectors.tolist()) == (["70", "9"], MATRIX.tolist())


def test_a_separator_may_be_named(write, read):
    assert read(write("a.export", "id~~title\n1~~Up, up\n"), separator="~~").texts.to_list() == ["Up, up"]


def test_items_counted_from_one_are_not_laid_on_rows_counted_from_zero(tmp_path, write, refusal):
    np.save(tmp_path / "a.npy", MATRIX)

    def rows(**given):
        params = DataParams(path=str(tmp_path / "a.npy"), interactions=str(write("a.json", '{"u": [2, 1]}')), **given)
        return read_interactions(params, read_catalog(params)).item.tolist()

    assert "count from 1" in refusal(rows)
    assert rows(first_key=1) == [1, 0]
    assert rows(first_key=0) == [1]


@pytest.mark.parametrize(
    "text",
    [
        "u 3 1 2\nv 4 2 1\n".replace("u", "7").replace("v", "8"),
        "7,3,1,2\n8,4,2,1\n",
        "7\t3 1 2\n8\t4 2 1\n",
        "7 3\n7 1\n7 2\n8 4\n8 2\n8 1\n",
        "user item\n7 3\n7 1\n7 2\n8 4\n8 2\n8 1\n",
        "user,items\nu,3|1|2\nv,4|2|1\n",
        "user,item_id\nu,\"['3', '1', '2']\"\nv,[4 2 1]\n".replace("[4 2 1]", '"[4, 2, 1]"'),
        "user,prev_items,target\nu,3 1,2\nv,4 2,1\n",
        "history\n3 1 2\n4 2 1\n",
        "user,history\nu,3\nu,3 1\nu,3 1 2\nv,4 2 1\n",
        "user,history,item\nu,3,1\nv,4 2,1\nu,3 1,2\n",
        "user,item,timestamp,history\nu,2,9,3 1\nu,3,7,\nu,1,9,3\nv,1,5,4 2\n",
    ],
)
def test_histories_read_the_same_however_they_are_laid_out(text, log):
    assert log(text) == ["312", "421"]


def test_histories_that_do_not_fit_together_are_refused(log, refusal):
    assert "does not go on from" in refusal(log, "user,history,item\nu,3 1,2\nu,4 4,3\n")


def test_a_key_with_a_space_is_no_history(log):
    assert log("user,item\nu,a b\nu,1\n") == ["a b1"]


def test_a_list_of_items_that_is_not_used_is_reported(log, said):
    assert log("user,item,basket\nu,1,2 3\n") == ["1"]
    assert '"basket" lists items, and is not used' in said.text
    assert log("user,item,basket\nu,1,2 3\n", history_column="basket") == ["231"]


@pytest.mark.parametrize(
    "text",
    [
        "user,item,event_date,time\nu,1,2021-03-02,20\nu,2,2020-03-02,95\n",
        "user,item,date,ts\nu,1,2021-03-02,1614700000\nu,2,2021-03-02,1614690000\n",
        "user,item,timestamp\nu,1,3/25/2020\nu,2,13.02.2020\n",
    ],
)
def test_the_finest_true_time_gives_the_order(text, log):
    assert log(text) == ["21"]


@pytest.mark.parametrize(
    ("header", "first", "second", "cause"),
    [
        ("timestamp", "4/30/2021", "03.04.2021", 'line 3: date "03.04.2021" reads two ways'),
        ("timestamp", "19/04/28", "22/02/15", "reads two ways"),
        ("timestamp", "1614700000", "1614600000000", "line 3: time 1614600000000 is in milliseconds"),
        ("timestamp", "1614700000", "20200102", "one unit"),
        ("timestamp", "28042019", "1022022", "end in the year"),
        ("timestamp,created_at", "1614700000,2015-01-01", "1614600000,2015-01-01", "hold different times"),
        ("time,when", "20,2021-03-02", "95,2020-03-02", "could be the time"),
        ("timestamp", "5", "", "data.incomplete_rows"),
    ],
)
def test_times_in_doubt_are_refused(header, first, second, cause, log, refusal):
    assert cause in refusal(log, f"user,item,{header}\nu,1,{first}\nu,2,{second}\n")


def test_digits_of_a_date_are_not_taken_for_unix_milliseconds(log, refusal):
    assert "every interaction is later" in refusal(log, "user,item,time\nu,1,202103021504\n", as_of="2020-01-01")


def test_incomplete_rows_are_left_out_and_counted_when_asked(log, said):
    assert log("user,item,time\nu,1,9\nu,2,\n,4,1\nu,3,8\n", incomplete_rows="skip") == ["31"]
    assert 'left out 1 row(s) in which the time in column "time" is empty, first line 3' in said.text


def test_interactions_are_weighed_by_a_number_or_by_their_type(write, refusal):
    path = write("a.csv", "user,item,event,hours\nu,1,view,2.5\nu,2,Purchase,0\nu,3,return,1\n")

    def weights(**params):
        return (
            read_interactions(DataParams(interactions=str(path), **params), KEYS).events.select("item", "weight").rows()
        )

    assert weights(weight_column="hours") == [(0, 2.5)]
    assert weights(event_weights={"view": 1, "purchase": 5, "return": 0}) == [(0, 1), (1, 5)]
    assert 'line 4: "return" in column "event" has no weight' in refusal(
        weights, event_weights={"view": 1, "purchase": 5}
    )
    assert "data.event_weights" in refusal(weights, weight_column="event")
