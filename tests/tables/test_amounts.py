from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from sidmill.catalog.items import read_catalog
from sidmill.params.data import DataParams
from sidmill.tables.amounts import read_amounts
from sidmill.tables.table import from_frame


def amounts(cells, mark=None, fitted=None, file="a.csv"):
    quantiles = () if fitted is None else np.quantile(fitted, np.linspace(0, 1, 33))
    table = replace(from_frame(pl.DataFrame({"price": cells}), file), number_cells=file.endswith((".jsonl", ".xlsx")))
    numbers, mark = read_amounts(table, "price", "price", mark, quantiles)
    return numbers.tolist(), mark


@pytest.mark.parametrize(
    ("cells", "given", "numbers", "mark"),
    [
        (["1.299 €", "12,50 €"], {}, [1299, 12.5], "comma"),
        (["1.299", "0.125"], {}, [1.299, 0.125], "point"),
        (["₹1,29,999", "1'299.5", "1e-3"], {}, [129999, 1299.5, 0.001], "point"),
        (["1 299 €", "5"], {}, [1299, 5], None),
        (["1.299 €"], {"mark": "comma"}, [1299], "comma"),
        (["$1,299"], {"mark": "point"}, [1299], "point"),
        ([1.299], {"mark": "comma"}, [1.299], None),
        (["1.299", "5"], {"file": "a.jsonl"}, [1.299, 5], None),
        (["12.5"], {"mark": "comma", "file": "a.xlsx"}, [12.5], None),
        (["1.299 €"], {"fitted": [0.99, 12.5, 2499]}, [1299], "comma"),
        (["$1,299"], {"fitted": [0.99, 12.5, 2499]}, [1299], "point"),
        (["1.299 €"], {"fitted": [1.049, 1.299, 899]}, [1.299], "point"),
        (["1.500"], {"fitted": [1.5, 2.25]}, [1.5], "point"),
        (["1.299 €", "9,99 €"], {"fitted": [0.99, 899]}, [1299, 9.99], "comma"),
    ],
)
def test_numbers_are_read_by_the_mark_that_is_known_or_shown(cells, given, numbers, mark):
    assert amounts(cells, **given) == (numbers, mark)


@pytest.mark.parametrize(
    ("cells", "given", "cause"),
    [
        (["899 €", "1.299 €"], {}, '"1.299 €" in column "price" reads two ways'),
        (["12,5", "0.125"], {}, 'for a decimal point, but "12,5" on row 0 (counting from 0) has a decimal comma'),
        (["12.50"], {"mark": "comma"}, "set data.sources.price.decimal_mark to point"),
        (["1.299"], {"mark": "comma", "file": "a.xlsx"}, "may be a number cell"),
        (["1.299 €"], {"fitted": [0.99, 899]}, "reads two ways"),
        (["1.299 €", "9,99 €"], {"fitted": [1.049, 1.299, 899]}, "this source is read with a decimal point"),
        (["1,2.5"], {}, "is not a number"),
    ],
)
def test_a_number_in_doubt_is_refused_with_the_cause(cells, given, cause, refusal):
    assert cause in refusal(amounts, cells, **given)


@pytest.mark.parametrize("cells", [["1\u00a0299,5", "12,5"], ["1.2995E+03", "1.25E+01"], ["1'299.50", "$12.5"]])
def test_a_column_of_numbers_is_known_for_one_however_they_are_written(cells):
    (source,) = read_catalog(DataParams(sources=["price"]), pl.DataFrame({"id": [1, 2], "price": cells})).sources
    assert (source.kind, source.values.tolist()) == ("number", [1299.5, 12.5])
