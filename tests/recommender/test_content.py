import numpy as np
import pytest

import sidmill
from sidmill.release.content import Content, content_from_ids, stored_content


@pytest.mark.parametrize("shape", [(500, 16), (500, 300), (5, 300), (1, 4)])
def test_compact_vectors_give_back_the_products_of_the_full_ones(shape):
    rng = np.random.default_rng(0)
    vectors = (3 + rng.standard_normal((shape[0], 12)) @ rng.standard_normal((12, shape[1]))).astype("f4")
    query, content = rng.standard_normal(shape[1]).astype("f4"), Content.fit(vectors, np.arange(len(vectors)))
    assert content.vectors.dtype == np.int8 and content.vectors.shape[1] <= 128
    np.testing.assert_allclose(content.similarities(query), vectors @ query, atol=0.03 * (vectors @ query).std() + 1e-4)


def test_add_extends_the_content_on_the_same_axes(shop):
    before, after = stored_content(shop.release), stored_content(shop.added)
    np.testing.assert_array_equal(after.vectors[: len(shop.release)], before.vectors)
    vectors = dict(shop.catalog.select("key", "embedding").iter_rows())
    np.testing.assert_allclose(after.similarities(np.eye(24)[0]), [vectors[key][0] for key in shop.added], atol=0.05)


def test_a_release_without_content_has_what_its_ids_decode_to(shop, tmp_path):
    files = {name: digest for name, digest in shop.release.manifest["files"].items() if "content" not in name}
    bare = sidmill.Release({**shop.release.manifest, "files": files}, shop.release._files)
    assert stored_content(bare) is None
    full = shop.old["embedding"].to_numpy()[:, 0]
    assert np.corrcoef(content_from_ids(bare).similarities(np.eye(24)[0]), full)[0, 1] > 0.8
    model = sidmill.Recommender.fit(bare, shop.log, params={"recommender.epochs": 1})
    assert [key[:2] for key in model.recommend([["3-1"]], 3)[0]] == ["4-"] * 3
