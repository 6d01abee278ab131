import numpy as np
import polars as pl
import pytest
from PIL import Image

import sidmill
from sidmill import InputError
from sidmill.commands.lookup import Finder
from sidmill.evaluate.quality import score
from sidmill.params import parse
from sidmill.stages.prepare import prepare, read_items


def prepared(frame, sources, **encoder):
    params = parse({"data": {"sources": sources}, "encoder": encoder})
    return prepare(params, read_items(params, None, frame))


def test_two_halves_of_the_signal_fused_beat_either_alone(fit, clustered):
    left, right = clustered(1000, 8, 6), clustered(1000, 8, 6, seed=1)
    frame = pl.DataFrame({"id": range(1000), "left": left, "right": 1000 * right + 50})  # in units of its own
    recalls = [
        score(np.hstack([left, right]), fit(frame, {"data.sources": names}).ids)["neighbour_recall"]
        for names in (["left", "right"], ["left"], ["right"])
    ]
    assert recalls[0] > 1.5 * max(recalls[1:])


@pytest.fixture(scope="module")
def shop(clustered):
    rng = np.random.default_rng(0)
    return pl.DataFrame(
        {
            "id": range(200),
            "title": [" ".join(rng.choice(list("abcdefgh"), 5)) for _ in range(200)],
            "clip": [None, *clustered(199, 6).tolist()],
            "price": [f"${price:,.2f}" for price in rng.lognormal(5, 2, 199)] + [""],
            "brand": rng.choice(["Acme", "Borg", "Cato"], 200),
        }
    )


def test_each_source_has_its_weights_share_of_the_variance(shop, small_encoder):
    weights = {"text": 4, "clip": 3, "price": 2, "brand": 1}
    found = prepared(shop, weights, name=str(small_encoder))
    assert [source["kind"] for source in found.sources] == ["text", "vector", "number", "category"]
    blocks = np.split(found.vectors, np.cumsum([source["dimensions"] for source in found.sources])[:-1], 1)
    assert [block.var(0).sum() for block in blocks] == pytest.approx([0.4, 0.3, 0.2, 0.1], rel=0.01)
    assert not blocks[1][0].any()  # the mean, for an item that has none
    assert not blocks[2][-1].any()


@pytest.mark.parametrize("prices", [["1,299.00", "$5", "20.5"], ["1.299,00 €", "5 €", "20,5 €"], [9e9, 1.0, 2.0]])
def test_numbers_count_by_their_rank_however_they_are_written(prices):
    dear, cheap, middling = prepared(pl.DataFrame({"id": [1, 2, 3], "price": prices}), ["price"]).vectors
    assert np.linalg.norm(dear - cheap) == pytest.approx(2**0.5 * np.linalg.norm(dear - middling), rel=0.01)


@pytest.mark.parametrize(
    ("prices", "cause"), [(["1,299", "5", "7"], "reads two ways"), (["1", "2", "ask"], "is not a number")]
)
def test_a_number_in_doubt_is_refused(prices, cause):
    with pytest.raises(InputError, match=cause):
        prepared(pl.DataFrame({"id": [1, 2, 3], "price": prices}), ["price"])


def test_a_release_fuses_later_items_as_it_did_its_own(fit, shop, small_encoder, tmp_path):
    sources = {"text": 1, "clip": 1, "price": 0.5, "brand": 0.5}
    fit(shop, {"data.sources": sources, "encoder.name": str(small_encoder)}, out=tmp_path / "first")
    first = sidmill.load(tmp_path / "first")
    nearest = first.table("items").select("^nearest_.$").to_numpy()
    assert first.encode(shop[5:9].drop("id")).tolist() == nearest[5:9].tolist()
    assert first.encode("a b c").shape == (3,)
    assert sidmill.add(first, shop[:1]) is first

    cheaper = shop.with_columns(price=pl.when(pl.col("id") == 7).then(pl.lit("1")).otherwise("price"))
    assert sidmill.add(first, cheaper).metrics["edited"] == 1
    again = fit(cheaper[:190], previous=first)
    assert (again.metrics["edited"], again.manifest["sources"]) == (1, first.manifest["sources"])
    with pytest.raises(InputError, match=r"price \(number, weight 2\)"):
        fit(shop, {"data.sources.price": 2}, previous=first)
    with pytest.raises(InputError, match='"brand", but there is no such column'):
        sidmill.add(first, shop.drop("brand"))


@pytest.fixture(scope="module")
def image_model(tmp_path_factory):
    """A small random one, which needs no download."""
    import torch
    from transformers import BitImageProcessorPil, Dinov2Config, Dinov2Model

    folder, size = tmp_path_factory.mktemp("vision"), {"height": 28, "width": 28}
    torch.manual_seed(0)
    config = Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=28, patch_size=14)
    Dinov2Model(config).save_pretrained(folder)
    BitImageProcessorPil(size={"shortest_edge": 28}, crop_size=size).save_pretrained(folder)
    return str(folder)


@pytest.fixture
def photos(tmp_path):
    """A catalog of four crops of each of six photographs, and the names of their files."""
    data, names = pytest.importorskip("skimage.data"), []
    for photo in ["astronaut", "coffee", "camera", "chelsea", "brick", "hubble_deep_field"]:
        picture = Image.fromarray(getattr(data, photo)())
        for step in range(4):
            names.append(f"{photo}-{step}.{['jpg', 'png'][step % 2]}")
            picture.crop((12 * step, 12 * step, *picture.size)).resize((160, 160)).save(tmp_path / names[-1])
    pl.DataFrame({"id": names, "photo": names}).write_csv(tmp_path / "items.csv")
    return names


@pytest.mark.usefixtures("data")  # it downloads the default model
def test_crops_of_one_photograph_share_their_first_code(fit, photos, tmp_path):
    firsts = fit(tmp_path / "items.csv", {"data.sources": "photo", "model.codebook_sizes": [4, 16]}).ids[:, 0]
    assert firsts.tolist() == np.repeat(firsts[::4], 4).tolist()
    assert len(set(firsts)) > 1


def test_an_image_is_known_by_its_bytes(fit, photos, image_model, tmp_path, monkeypatch):
    params = {"data.sources": "photo", "encoder.image_name": image_model, "model.codebook_sizes": [4, 32]}
    release, names = fit(tmp_path / "items.csv", params), photos
    (tmp_path / names[0]).write_bytes((tmp_path / names[4]).read_bytes())
    with monkeypatch.context() as patch:
        patch.delattr("sidmill.embed.images._load")  # the cache knows these bytes
        edited = sidmill.add(release, tmp_path / "items.csv", params={"release.reassign_edited": True})
    assert (edited.metrics["edited"], edited.ids[0, 0]) == (1, release.ids[4, 0])
    (tmp_path / names[1]).write_text("no picture")
    with pytest.raises(InputError, match=r"astronaut-1\.png: cannot be read \(not an image"):
        sidmill.add(release, tmp_path / "items.csv")
    (tmp_path / names[1]).unlink()
    with pytest.raises(InputError, match="line 3: there is no image"):
        sidmill.add(release, tmp_path / "items.csv")


def test_later_releases_keep_the_image_roots(fit, photos, image_model, tmp_path):
    (tmp_path / "feeds").mkdir()
    frame = pl.DataFrame({"id": photos, "photo": [str(tmp_path / name) for name in photos]})
    frame.write_csv(feed := tmp_path / "feeds/items.csv")
    params = {"data.sources": "photo", "encoder.image_name": image_model, "model.codebook_sizes": [4, 32]}
    first = fit(frame[:20], params | {"data.image_roots": str(tmp_path)})
    assert sidmill.add(first, feed).metrics["added"] == 4
    assert sidmill.fit(feed, previous=first, train={"epochs": 1}).metrics["edited"] == 0
    wider = sidmill.add(first, feed, data={"image_roots": "https://cdn.test"})
    assert wider.manifest["params"]["data"]["image_roots"] == [str(tmp_path), "https://cdn.test"]
    assert first.encode(frame[:2]).shape == (2, 2)


@pytest.mark.parametrize("sources", [None, {"text": 1, "brand": 0.01}])
def test_a_search_takes_the_query_prompt_and_encode_the_documents(sources, fit, small_encoder):
    """The query "b" with the prompt "a a" is the text of the item "a b" with its prompt, "a"."""
    titles = [*"bcdefg", *(f"a {letter}" for letter in "bcdefg")]
    encoder = {"name": str(small_encoder), "prompt": "a ", "query_prompt": "a a ", "precision": "float32"}
    frame = pl.DataFrame({"id": titles, "title": titles, "brand": "x"})
    release = fit(frame, {"encoder": encoder, "data.sources": sources, "model.codebook_sizes": [4, 8]})
    found = Finder(release).near("b", len(titles))
    assert max(found["matches"], key=lambda each: each["similarity"])["key"] == "a b"
    assert found["codes"] == release.encode("b").tolist()
