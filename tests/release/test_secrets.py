import io
import json
import logging

import numpy as np
import polars as pl
import pytest

import sidmill
from sidmill.release.files import checksum
from sidmill.release.redaction import without_secrets
from tests.website import website

WORD = "hunter2"


def items(keys):
    vectors = np.random.default_rng(keys[0]).normal(size=(len(keys), 8)).astype("f4")
    return pl.DataFrame({"id": list(map(str, keys)), "embedding": vectors})


def leaks(folder):
    return [
        file
        for file in folder.rglob("*")
        if WORD in file.name or (file.is_file() and WORD.encode() in file.read_bytes())
    ]


def test_a_signed_address_works_is_stored_nowhere_and_may_be_signed_afresh(fit, tmp_path, caplog, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(logging.getLogger("sidmill"), "handlers", [caplog.handler])
    caplog.set_level(logging.INFO, "sidmill")
    items(range(100)).write_parquet(catalog := io.BytesIO())
    log = "user,item\n" + "".join(f"{n // 5},{n}\n" for n in range(100))
    with website() as site:
        site.pages.update({"/items.parquet": [catalog.getvalue()], "/log.csv": [log.encode()]})
        for day in (1, 2):
            release = fit(
                f"{site.url}/items.parquet?Expires={day}&Signature={WORD}{day}",
                interactions=f"http://ann:{WORD}{day}@{site.host}/log.csv",
                out=tmp_path / "v1",
            )
    assert (f"/items.parquet?Expires=2&Signature={WORD}2", None) in site.asked
    assert release.manifest["params"]["data"]["path"] == f"{site.url}/items.parquet?***"
    assert "holds this release already" in caplog.text
    assert WORD not in caplog.text
    assert not leaks(tmp_path)


@pytest.mark.parametrize("summed", [True, False])
def test_an_old_manifests_secret_is_not_passed_on(summed, fit, tmp_path):
    fit(items(range(100))).save(old := tmp_path / "old")
    manifest = json.loads((old / "manifest.json").read_text())
    manifest["params"]["data"]["path"] = f"https://ann:{WORD}@shop.test/items.csv?sig={WORD}"
    manifest["params"]["train"]["init"] = {"path": f"https://shop.test/w.pt?token={WORD}"}
    del manifest["checksum"]
    (old / "manifest.json").write_text(json.dumps(manifest | ({"checksum": checksum(manifest)} if summed else {})))

    sidmill.add(old, items(range(100, 110)), tmp_path / "new")
    sidmill.add(old, items(range(100)), tmp_path / "same")
    assert leaks(tmp_path) == [old / "manifest.json"]
    with without_secrets(old) as copy:
        assert not leaks(copy)
        assert sidmill.load(copy).name == manifest["name"]
