import logging

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sidmill.addresses import expanded, redacted, redacted_text
from sidmill.errors import InputError

SECRET = {
    "https://ann:hunter2@shop.test/items.csv": "https://***@shop.test/items.csv",
    "https://ann:hun@ter2@shop.test:8443/a@2x.csv": "https://***@shop.test:8443/a@2x.csv",
    "https://hunter2@shop.test/items.csv": "https://***@shop.test/items.csv",
    "https:/ann:hunter2@shop.test/w.pt": "https:/***@shop.test/w.pt",
    "s3://AKIA:hun/ter2@shop/items.csv": "s3://***@shop/items.csv",
    "https://shop.test/i.csv?X-Amz-Date=20260101&X-Amz-Signature=hunter2": "https://shop.test/i.csv?***",
    "https://shop.test/i.csv?se=2026-01-01&sig=hunter2": "https://shop.test/i.csv?***",
    "https://shop.test/i.csv?api_key=hunter2": "https://shop.test/i.csv?***",
    "https://shop.test/i.csv?s=9f86d081884c7d659a2f": "https://shop.test/i.csv?***",
    "zip://i.csv::sftp://ann:hunter2@shop.test/all.zip": "zip://i.csv::sftp://***@shop.test/all.zip",
    "zip://i.csv::https://shop.test/all.zip?token=hunter2": "zip://i.csv::https://shop.test/all.zip?***",
}
HARMLESS = [
    "data/raw/items?token=1.csv",
    "https://shop.test:8443/a@2x.csv?format=csv&gid=0",
    "https://shop.test/i.csv?$SIGNATURE",
    "https://$USER:$PASSWORD@shop.test/i.csv?token=$TOKEN",
    "abfs://container@account.dfs.core.windows.net/i.csv",
    "hf://datasets/owner/name@main/i.parquet",
    "github://owner:name@main/i.csv",
    "zip://i.csv::/home/ann@shop/all.zip",
    "http://[::1]:80/a@b.csv",
]


@pytest.mark.parametrize(("address", "shown"), SECRET.items())
def test_a_secret_is_hidden_in_an_address_an_error_and_the_log(address, shown, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("sidmill"), "handlers", [caplog.handler])
    assert redacted(address) == redacted(shown) == shown
    assert str(InputError(f"{address}, line 2: empty.")) == f"{shown}, line 2: empty."
    logging.getLogger("sidmill").warning("Read '%s'.", address)
    assert f"Read '{shown}'." in caplog.text


@pytest.mark.parametrize("address", HARMLESS)
def test_an_address_with_no_secret_stays_as_it_is(address):
    assert redacted(address) == redacted_text(address) == address


@settings(derandomize=True, deadline=None, database=None)
@given(st.text("ab01/?#&=%+! ", max_size=9) | st.text("ab01@:#", max_size=9), st.sampled_from(["https", "ftp", "s3"]))
def test_no_password_survives(middle, scheme):
    password = f"x{middle}Z"
    address = f"{scheme}://ann:{password}@shop.test/items.csv"
    assert "Z" not in redacted(address)
    assert "Z" not in redacted_text(f"Cannot log in with {password} at {address}.", address)


def test_variables_are_whole_parts_of_an_address(monkeypatch):
    monkeypatch.setenv("WORD", "a/b@c")
    monkeypatch.setenv("SIGNED", "se=1&sig=%2F")
    assert expanded("https://ann:$WORD@h/i.csv?$SIGNED") == "https://ann:a%2Fb%40c@h/i.csv?se=1&sig=%2F"
    assert expanded("https://ann:pa$WORD@h/$web/i.csv?$format=csv") == "https://ann:pa$WORD@h/$web/i.csv?$format=csv"
    assert redacted_text("a/b@c is wrong", "ftp://ann:$WORD@h/i.csv") == "*** is wrong"
