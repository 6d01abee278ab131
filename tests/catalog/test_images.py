import hashlib
import io
import os
import zipfile

import numpy as np
import polars as pl
import pytest
from PIL import Image, ImageFile

from sidmill.catalog import images
from sidmill.catalog.image_roots import ImageRoots
from sidmill.catalog.items import read_catalog
from sidmill.errors import InputError, SidmillError
from sidmill.params.data import DataParams
from sidmill.tables import downloads
from tests.website import website

SOURCES = {"photo": {"kind": "image"}}


def saved(picture, kind="PNG"):
    picture.save(data := io.BytesIO(), kind)
    return data.getvalue()


def digest(data):
    return hashlib.blake2b(data, digest_size=16).digest()


def table(cell):
    return pl.DataFrame({"id": ["a"], "photo": [str(cell)]})


PHOTO = saved(Image.fromarray(np.random.default_rng(0).integers(256, size=(400, 400, 3), dtype=np.uint8)))


@pytest.fixture
def site(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(downloads, "WAITS", (0, 0, 0))
    with website() as served:
        yield served


@pytest.fixture
def hashed(tmp_path):
    """The digest of the image that one cell names, in a catalog in the folder "shop"."""
    (tmp_path / "shop").mkdir()

    def hashed(cell, *roots):
        table(cell).write_csv(path := tmp_path / "shop/items.csv")
        params = DataParams(path=str(path), sources=SOURCES, image_roots=tuple(map(str, roots)))
        return read_catalog(params).sources[0].digests.tobytes()

    return hashed


def test_a_cell_reads_only_under_the_catalogs_folder_and_the_roots(hashed, refusal, tmp_path):
    (private := tmp_path / "shop-private").mkdir()
    for folder in (private, tmp_path / "shop"):
        (folder / "a.png").write_bytes(PHOTO)
    (tmp_path / "shop/link").symlink_to(private)
    assert hashed("a.png") == hashed(tmp_path / "shop/a.png") == hashed("../shop/a.png") == digest(PHOTO)
    for cell in ("../shop-private/a.png", "link/a.png", private / "a.png", f"file://{private}/a.png"):
        assert f"If you trust {private}, add it" in refusal(hashed, cell)
        assert hashed(cell, private) == digest(PHOTO)
    assert "outside" in refusal(hashed, f"local://{private}/a.png")
    assert "one image" in refusal(hashed, f"simplecache://a.png::{private}/a.png", "simplecache://a.png")
    os.mkfifo(tmp_path / "shop/pipe.png")
    assert "there is no image" in refusal(hashed, "pipe.png")


def test_a_table_in_memory_reads_only_under_the_roots(refusal, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.png").write_bytes(PHOTO)
    assert "data.image_roots" in refusal(read_catalog, DataParams(sources=SOURCES), table("a.png"))
    found = read_catalog(DataParams(sources=SOURCES, image_roots="."), table("a.png"))
    assert found.sources[0].digests.tobytes() == digest(PHOTO)


@pytest.mark.parametrize(
    ("root", "cell", "allowed"),
    [
        ("https://cdn.test", "https://CDN.test:443/a.png", True),
        ("http://cdn.test", "https://cdn.test/a.png", True),
        ("https://*.cdn.test/", "https://eu.cdn.test/a.png", True),
        ("s3://shop/photos", "s3://shop/photos/a.png", True),
        ("https://cdn.test", "http://cdn.test/a.png", False),
        ("https://cdn.test", "https://cdn.test:8443/a.png", False),
        ("https://cdn.test", "https://cdn.test.other.test/a.png", False),
        ("https://cdn.test", "https://cdn.test@other.test/a.png", False),
        ("https://cdn.test", "https://other.test\\@cdn.test/a.png", False),
        ("https://cdn.test/shop", "https://cdn.test/shop2/a.png", False),
        ("https://cdn.test/shop", "https://cdn.test/shop/%2e%2e/a.png", False),
        ("https://cdn.test/shop", "https://cdn.test/other/..%2Fshop/a.png", False),
        ("s3://shop/photos", "s3://shop/photos/a?/../../a.png", False),
        ("s3://shop", "s3://shop2/a.png", False),
    ],
)
def test_an_address_must_lie_under_a_root(root, cell, allowed, refusal):
    roots = ImageRoots.around(None, [root])
    assert roots.file(cell).address == cell if allowed else "outside" in refusal(roots.file, cell)


def test_no_host_is_asked_that_no_root_names_even_by_a_redirect(hashed, site, refusal):
    with website() as other:
        other.pages["/a.png"] = [PHOTO]
        site.pages["/a.png"] = [(302, {"Location": f"{other.url}/a.png"}, b"")]
        assert f"If you trust {other.url}, add it" in refusal(hashed, f"{other.url}/a.png", site.url)
        assert f"If you trust {other.url}, add it" in refusal(hashed, f"{site.url}/a.png", site.url)
        assert not other.asked
        assert hashed(f"{site.url}/a.png", site.url, other.url) == digest(PHOTO)


def test_a_remote_catalog_reads_its_own_folder_and_no_local_file(site, read, refusal, tmp_path, monkeypatch):
    monkeypatch.setenv("WORD", "hunter2")
    (tmp_path / "a.png").write_bytes(PHOTO)
    site.pages.update({"/shop/$WORD/a.png": [PHOTO], "/a.png": [PHOTO]})

    def hashed(cell):
        site.pages["/shop/items.csv"] = [table(cell).write_csv().encode()]
        return read(f"http://ann:$WORD@{site.host}/shop/items.csv", sources=SOURCES).sources[0].digests.tobytes()

    assert hashed("$WORD/a.png") == digest(PHOTO)  # the catalog's variable is filled in, and never the cell's
    assert site.asked[-1] == ("/shop/$WORD/a.png", "Basic YW5uOmh1bnRlcjI=")
    assert "outside" in refusal(hashed, "../a.png")
    assert "outside" in refusal(hashed, f"file://{tmp_path}/a.png")


@pytest.mark.parametrize("folder", ["", "shop/"])
def test_a_catalog_in_an_archive_reads_the_images_beside_it(folder, read, tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr(f"{folder}items.csv", table("a.png").write_csv())
        archive.writestr(f"{folder}a.png", PHOTO)
    found = read(f"zip://{folder}items.csv::{tmp_path}/all.zip", sources=SOURCES)
    assert found.sources[0].digests.tobytes() == digest(PHOTO)


def test_an_image_arrives_whole_through_an_outage(hashed, site):
    cut = (200, {"Content-Length": len(PHOTO)}, PHOTO[:999])
    site.pages["/a.png"] = [(429, {"Retry-After": "0"}, b""), 503, cut, PHOTO]
    assert hashed(f"{site.url}/a.png", site.url) == digest(PHOTO)


@pytest.mark.parametrize(
    ("status", "words", "exit_status", "tries"),
    [
        (401, "denies access (HTTP 401)", 2, 1),
        (403, "denies access (HTTP 403)", 2, 1),
        (404, ": no such file|there is no image", 2, 1),
        (429, "busy or down (HTTP 429)", 1, 4),
        (503, "busy or down (HTTP 503)", 1, 4),
    ],
)
def test_each_failure_is_named_and_only_an_outage_is_retried(status, words, exit_status, tries, hashed, read, site):
    site.pages.update({"/a.png": [status], "/items.csv": [status]})
    for call in (
        lambda: hashed(f"{site.url}/a.png?sig=hunter2", site.url),
        lambda: read(f"http://ann:hunter2@{site.host}/items.csv?sig=hunter2"),
    ):
        with pytest.raises(SidmillError, match=words.replace("(", r"\(").replace(")", r"\)")) as caught:
            call()
        assert caught.value.exit_status == exit_status
        assert "hunter2" not in str(caught.value)
    assert sum(path.startswith("/a.png") for path, _ in site.asked) == tries


def test_a_server_that_is_down_is_no_missing_file(hashed, read, site):
    with website() as gone:
        pass
    for call in (lambda: hashed(f"{gone.url}/a.png?sig=hunter2", gone.url), lambda: read(f"{gone.url}/items.csv")):
        with pytest.raises(downloads.Outage, match="cannot be reached") as caught:
            call()
        assert "hunter2" not in str(caught.value)


def test_a_placeholder_is_never_embedded_under_the_images_digest(site):
    site.pages["/a.png"] = [PHOTO, saved(Image.new("RGB", (8, 8)))]
    image = ImageRoots.around(None, [site.url]).file(f"{site.url}/a.png")
    with pytest.raises(SidmillError, match="changed while"):
        images.decoded(image, images.digest(image))


def test_limits_hold_before_an_image_is_decoded(hashed, site, refusal, tmp_path, monkeypatch):
    for name, size in {"large": (13_000, 13_000), "thin": (1, 5_000)}.items():
        Image.new("1", size).save(tmp_path / f"shop/{name}.png")
    monkeypatch.delattr(ImageFile.ImageFile, "load")
    assert "13,000 × 13,000 is over the limit of 70,000,000 pixels" in refusal(hashed, "large.png")
    assert "1,000 times the other" in refusal(hashed, "thin.png")
    monkeypatch.setattr(images, "MAX_BYTES", len(PHOTO) - 1)
    site.pages["/a.png"] = [PHOTO]
    with pytest.raises(InputError, match=r"line 2: image .* is over the limit"):
        hashed(f"{site.url}/a.png", site.url)


@pytest.mark.parametrize(
    ("dtype", "factor", "offset"),
    [("u2", 257, 0), ("u2", 16, 0), ("i4", 1, 0), ("i4", 257, 0), ("i4", 2**23, -(2**30)), ("f4", 1 / 255, 0),
     ("f4", 1, 0), ("f4", 2 / 255, -1)],
)  # fmt: skip
def test_a_grey_ramp_is_the_same_at_any_depth(dtype, factor, offset):
    ramp = np.arange(256).reshape(16, 16)
    data = saved(Image.fromarray((ramp * factor + offset).astype(dtype)), "TIFF")
    assert images.digest(data) == digest(data)
    np.testing.assert_allclose(np.asarray(images.decoded(data, digest(data)))[..., 0], ramp, atol=1)
