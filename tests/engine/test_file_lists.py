from pathlib import Path

import pytest

from sidmill.engine import FileLists
from sidmill.errors import InputError


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("data/a1.csv", "data/a2.csv", "data/b [x].csv", "more/c.csv"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("1,2\n")


def test_a_list_is_given_in_place_or_in_a_text_file_that_it_is_relative_to():
    Path("data/list.txt").write_bytes('\ufeff# chosen\r\n\r\n "b [x].csv" \r\n'.encode())
    lists = FileLists(train=["data/a*.csv"], validation="data/list.txt", test=["more"])
    expected = {"train": ["data/a1.csv", "data/a2.csv"], "validation": ["data/b [x].csv"], "test": ["more"]}
    assert {part: list(map(str, paths)) for part, paths in lists.parts().items()} == expected
    assert Path("data/list.txt") in lists.paths()


@pytest.mark.parametrize(
    ("test", "message"),
    [
        (["more/../data/a1.csv"], "a1.csv is listed for both test and train"),
        (["data"], "a1.csv is listed for both test and train"),
        (["more", "more/c.csv"], "c.csv is listed twice for test"),
        (["d.csv"], 'there is no file "d.csv"'),
        ("more/c.csv", r'c.csv, line 1: there is no file "1,2".*write \[more/c.csv\]'),
        ("absent.txt", "cannot be read"),
        ([], "is empty"),
    ],
)
def test_a_list_that_leaks_or_names_nothing_is_refused(test, message):
    with pytest.raises(InputError, match=message):
        FileLists(train=["data/a1.csv"], validation=["data/a2.csv"], test=test).parts()
