"""The losses, the geometry and the matching, against scikit-learn, scipy, scikit-image and brute force."""

import cmath
from itertools import product

import numpy as np
import pytest
import torch
from scipy import ndimage

from sidmill.recipes.dense_descriptors import matching
from sidmill.recipes.dense_descriptors.evaluation import Pair, accuracy, raw_patches, sift_matches
from sidmill.recipes.dense_descriptors.matching import Features, Matches, find_view, match, mutual_nearest, refine, sift
from sidmill.recipes.dense_descriptors.network import (
    RankingLoss,
    average_precision,
    correlation,
    pyramid,
    pyramid_loss,
    uniqueness,
)
from sidmill.recipes.dense_descriptors.params import MatchParams
from sidmill.recipes.dense_descriptors.warps import (
    Crops,
    anchors,
    held_out_pair,
    pixel_grid,
    project,
    resize,
    sample,
    warp,
)


def texture(side, blur=2):
    image = ndimage.gaussian_filter(np.random.default_rng(0).random((side, side)), blur)
    return torch.from_numpy((image - image.min()) / np.ptp(image)).float()


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("bins", "levels", "tolerance"), [(20, 19, 1e-6), (20_000, 10**9, 1e-3)])
def test_ap_is_scikit_learns_on_the_bin_centres_and_with_fine_bins(seed, bins, levels, tolerance):
    metrics = pytest.importorskip("sklearn.metrics")
    scores, count = np.random.default_rng(seed).integers(levels + 1, size=(3, 30)) / levels, 1 + 2 * seed
    found = average_precision(*torch.from_numpy(scores).split([count, 30 - count], 1), bins)
    expected = [metrics.average_precision_score(np.arange(30) < count, row) for row in scores]
    np.testing.assert_allclose(found, expected, atol=tolerance)


def test_the_gradient_of_ap_is_its_finite_difference():
    torch.manual_seed(0)
    scores = [(0.6 + 0.2 * torch.rand(2, count, dtype=torch.float64)).requires_grad_() for count in (2, 6)]
    assert torch.autograd.gradcheck(average_precision, scores)


def test_the_ranking_loss_is_low_only_under_the_right_homography():
    torch.manual_seed(0)
    cells = torch.randn(2, 128, 12, 14)
    first, second = cells[..., 2:], cells[..., :12]  # 8 pixels to the right
    right, wrong = (torch.tensor([[1, 0, x], [0, 1, 0], [0, 0, 1.0]]).expand(2, 3, 3) for x in (8, 4))
    assert RankingLoss(0)(first, second, right) < 0.03
    assert RankingLoss(0)(first, second, wrong) > 0.8


def test_the_pyramid_is_its_recursive_definition():
    torch.manual_seed(0)
    first, second = (torch.randn(2, 3, 10, 12, dtype=torch.float64) + 0.3 for _ in range(2))
    one, other = (cells[1].numpy() / np.linalg.norm(cells[1].numpy(), axis=0) for cells in (first, second))
    known = {}

    def score(level, row, column, y, x):
        if (key := (level, row, column, y, x)) in known:
            return known[key]
        if level == 0:
            patch = one[:, 2 * row : 2 * row + 2, 2 * column : 2 * column + 2]
            return (patch * other[:, y : y + 2, x : x + 2]).sum() / 4
        height, width = [(9, 11), (5, 6)][level - 1]
        apart, total = 2 ** (level - 1), 0
        for down, right in product((0, 1), repeat=2):
            centre_y, centre_x = 2 * (y + down), 2 * (x + right)
            if centre_y < height and centre_x < width:
                moves = product(range(centre_y - 1, centre_y + 2), range(centre_x - 1, centre_x + 2))
                child = (level - 1, row + down * apart, column + right * apart)
                total += max(score(*child, v, u) for v, u in moves if 0 <= v < height and 0 <= u < width)
        return known.setdefault(key, max(0, total / 4) ** 1.5)

    expected = np.reshape([score(2, *index) for index in np.ndindex(2, 3, 3, 3)], (2, 3, 3, 3))
    assert expected.any()
    np.testing.assert_allclose(pyramid(correlation(first, second), 2)[1], expected, atol=1e-9)


def test_a_perfect_match_keeps_a_score_of_one_up_the_pyramid():
    torch.manual_seed(0)
    cells = torch.randn(1, 64, 16, 20)
    top = pyramid(correlation(cells[..., 4:], cells[..., :16]), 2)[0, 2, 0]  # from cell (4, 0) to cell (4, 4)
    assert top[1, 1] == pytest.approx(1, abs=1e-5)
    assert top.flatten().sort().values[-2] < 0.5


def test_the_pyramid_loss_rewards_one_consistent_match():
    maps = torch.zeros(3, 2, 2)
    maps[0, 0, 0] = maps[1, 0] = 1
    np.testing.assert_allclose(uniqueness(maps), [1 / 1.03**2, 2 / 2.03**2, 0], rtol=1e-6)
    torch.manual_seed(0)
    cells = torch.randn(1, 64, 16, 16)
    repeating, scrambled = cells[..., :4, :4].repeat(1, 1, 4, 4), cells.flip(2)
    assert pyramid_loss(cells, cells) < 2 * min(pyramid_loss(repeating, repeating), pyramid_loss(cells, scrambled))


def test_warp_is_scipys_interpolation():
    image, homography = texture(30), np.array([[1.2, 0.2, -9], [-0.1, 1.3, -5], [1e-3, 2e-3, 1]])
    y, x = np.mgrid[:12, :15]
    u, v, w = np.tensordot(np.linalg.inv(homography), [x, y, np.ones_like(x)], 1)
    expected = ndimage.map_coordinates(image.numpy(), [v / w, u / w], order=1)
    np.testing.assert_allclose(warp(image, torch.from_numpy(homography), 12, 15), expected, atol=1e-5)


@pytest.mark.parametrize("factor", [0.37, 1.5])
def test_a_resized_ramp_has_its_values_where_the_homography_says(factor):
    resized, homography = resize(pixel_grid(50, 70).sum(1).reshape(50, 70), factor)
    found = sample(resized[None, None], project(homography, torch.tensor([[[20.0, 30.0]]])))
    assert found.item() == pytest.approx(50, abs=0.1)


@pytest.mark.parametrize("seed", range(3))
def test_generated_views_agree_under_their_homography_and_not_beside_it(seed):
    rng, photograph = np.random.default_rng(seed), (texture(160) * 255).byte()
    batch = Crops([photograph], anchors(photograph, rng)[None], 64).batch(np.array([seed]), rng)
    made = [(*batch["views"][:, 0], batch["homography"][0]), (photograph, *held_out_pair(photograph, rng))]
    for first, second, homography in made:
        points = pixel_grid(24, 24) + len(first) // 2 - 12
        here = sample(first[None, None].float(), points[None]).flatten()
        shifts = torch.tensor([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]])[:, None]
        there = sample(second.float().expand(5, 1, -1, -1), project(homography, points) + shifts)[..., 0]
        likeness = np.corrcoef(here, there)[0, 1:]
        assert likeness.argmax() == 0
        assert likeness[0] > 0.9


def test_mutual_nearest_in_blocks_is_brute_force():
    torch.manual_seed(0)
    first, second = torch.randn(50, 4), torch.randn(37, 4)
    table = (first @ second.T).numpy()
    expected = [(i, j) for i, j in np.ndindex(50, 37) if table[i, j] == table[i].max() == table[:, j].max()]
    rows, columns, scores = mutual_nearest(first, second, block=7)
    assert list(zip(rows.tolist(), columns.tolist(), strict=True)) == expected
    np.testing.assert_allclose(scores, table[rows, columns], rtol=1e-5)


@pytest.mark.parametrize("view", [cmath.rect(0.8, 2.0), cmath.rect(1.3, -0.7)])
def test_the_search_finds_the_rotation_and_zoom(view):
    shift = 48 * (1 + 1j) * (1 - view)
    homography = torch.tensor([[view.real, -view.imag, shift.real], [view.imag, view.real, shift.imag], [0, 0, 1]])
    torch.manual_seed(0)
    first = Features(texture(96), 22 + 52 * torch.rand(60, 2))
    second = Features(warp(first.image, homography, 96, 96), project(homography, first.points))
    found = find_view(raw_patches, first, second, MatchParams(max_zoom=1.4))
    assert found == pytest.approx(view, abs=0.03)
    assert Pair("", 2, first, second, None, homography).true_view == pytest.approx(view, abs=1e-4)
    assert accuracy(match(raw_patches, first, second, found, [1, 0.5]), homography)["mma_1"] > 0.95


@pytest.mark.parametrize("view", [1, cmath.rect(1.3, 2)])
def test_refining_brings_near_misses_home_and_keeps_every_match(view, monkeypatch):
    monkeypatch.setattr(matching, "REFINED_AT_ONCE", 1000)
    shift = 48 * (1 + 1j) * (1 - view)
    homography = torch.tensor([[view.real, -view.imag, shift.real], [view.imag, view.real, shift.imag], [0, 0, 1]])
    torch.manual_seed(0)
    points, misses = 30 + 36 * torch.rand(20, 2), torch.polar(torch.full((20,), 4.5), 7 * torch.rand(20))
    rough = Matches(points, project(homography, points) + torch.view_as_real(misses), torch.ones(20))
    images = texture(96), warp(texture(96), homography, 96, 96)
    refined = refine(raw_patches, images, rough, view, MatchParams(scales=(1, 0.5)))
    assert (accuracy(rough, homography)["mma_3"], accuracy(refined, homography)["mma_1"]) == (0, 1)
    assert sorted(refined.first.tolist()) == sorted(points.tolist())


def test_accuracy_counts_matches_within_each_radius_of_the_second_image():
    second = torch.tensor([[2, 2], [2, 5], [5, 6], [9, 9.0]])
    found = accuracy(Matches(torch.ones(4, 2), second, torch.ones(4)), torch.diag(torch.tensor([2, 2, 1.0])))
    assert found == {"mma_1": 0.25, "mma_3": 0.5, "mma_5": 0.75, "matches": 4}


def test_a_keypoint_lies_at_the_centre_of_its_blob():
    pytest.importorskip("skimage")
    blob = (-(pixel_grid(40, 50) - torch.tensor([30, 17])).square().sum(1) / 18).exp().reshape(40, 50)
    np.testing.assert_allclose(sift(blob).keypoints, [[30, 17]], atol=0.1)


def test_sift_is_matched_as_scikit_image_matches_it():
    feature = pytest.importorskip("skimage.feature")
    first, second = sift(texture(64)[:56]), sift(texture(64)[8:].rot90())
    expected = feature.match_descriptors(first.histograms.numpy(), second.histograms.numpy(), metric="cosine")
    assert len(expected) > 10
    np.testing.assert_array_equal(sift_matches(first, second).second, second.points[expected[:, 1]])
