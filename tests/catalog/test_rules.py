import pytest

import sidmill
from sidmill.catalog.rules import stored_rules
from sidmill.params import parse
from sidmill.stages.prepare import read_items


@pytest.mark.usefixtures("released")
@pytest.mark.parametrize("version", [None, 1, 2])
def test_the_parent_chooses_the_rules_whatever_old_params_say(version, write):
    path = write("a.csv", "id,title,vendor\na,Hat,Acme\n")
    params = parse({"data": {"path": str(path)}, "encoder": {"version": version}})
    assert read_items(params, sidmill.load("text")).texts[0] == "Hat"
    assert read_items(params, None).texts[0] == "Hat. Acme"


def test_rules_of_a_later_sidmill_are_refused(refusal):
    assert "Upgrade sidmill" in refusal(stored_rules, {"input_version": 4})
