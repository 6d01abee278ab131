"""Fixtures for the tests of tables/, catalog/ and embed/."""

import logging

import pytest

from sidmill.catalog.items import read_catalog
from sidmill.errors import InputError
from sidmill.params.data import DataParams


@pytest.fixture
def write(tmp_path):
    """Write text or bytes, exactly as given, and return the path."""

    def write(name, content):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture
def read():
    return lambda path, **params: read_catalog(DataParams(path=str(path), **params))


@pytest.fixture
def refusal():
    """The message with which a call is refused, which must be one line."""

    def refusal(function, *arguments, **keywords):
        with pytest.raises(InputError) as caught:
            function(*arguments, **keywords)
        assert "\n" not in str(caught.value)
        return str(caught.value)

    return refusal


@pytest.fixture
def said(caplog, monkeypatch):
    """What sidmill logs, whichever handlers an earlier test has given it."""
    logger = logging.getLogger("sidmill")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    with caplog.at_level(logging.INFO, "sidmill"):
        yield caplog
