"""The losses, the geometry and the matching, against scikit-learn, scipy, scikit-image and brute force."""

from itertools import product

import numpy as np
import pytest
import torch
from scipy import ndimage
from scipy.spatial.distance import cdist

from sidmill.recipes.dense_descriptors import matching, warps
from sidmill.recipes.dense_descriptors.evaluation import Pair, accuracy, raw_patches, sift_matches
from sidmill.recipes.dense_descriptors.losses import (
    RankingLoss,
    average_precision,
    correlation,
    pyramid,
    pyramid_loss,
    training_points,
    uniqueness,
)
from sidmill.recipes.dense_descriptors.matching import (
    SAME_VIEW,
    Features,
    Matches,
    common_frame,
    match,
    mutual_nearest,
    refine,
    sift,
    strength,
)
from sidmill.recipes.dense_descriptors.network import unit
from sidmill.recipes.dense_descriptors.params import MatchParams
from sidmill.recipes.dense_descriptors.search import find_view
from sidmill.recipes.dense_descriptors.warps import (
    Change,
    Crops,
    anchors,
    blur,
    fine_warp,
    held_out_pair,
    pixel_grid,
    project,
    resize,
    rotation,
    sample,
    warp,
)


def about_the_centre(side, angle=0.0, zoom=1.0, tilt=1.0):
    """A view, and the homography that applies it to a square image."""
    view = torch.from_numpy(rotation(angle) @ np.diag([zoom, zoom / tilt, 1]) @ rotation(0.4 * (tilt > 1)))
    view[:2, 2] = side / 2 * (1 - view[:2, :2].sum(1))
    return view[:2, :2], view.float()


def texture(side):
    image = ndimage.gaussian_filter(np.random.default_rng(0).random((side, side)), 2)
    return torch.from_numpy((image - image.min()) / np.ptp(image)).float()[None]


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


def test_the_ranking_loss_is_low_only_for_descriptors_that_tell_a_point_from_its_ring():
    torch.manual_seed(0)
    homography = about_the_centre(96, 0.1, 1.1)[1].expand(2, 3, 3)
    sources, places = training_points(96, homography)
    targets, waves = project(homography, sources), torch.randn(2, 2, 64)
    assert (places - targets).norm(dim=2).max() <= 2.5

    def loss(frequency, shift=0):
        angles = (points @ waves * frequency for points in (targets, places + shift))
        return RankingLoss(0)(*(unit(torch.cat([each.cos(), each.sin()], 2)) for each in angles), targets, places, 96)

    assert loss(0.3) < 0.1
    assert loss(0.01) > 0.5  # too smooth
    assert loss(0.3, shift=6) > 0.8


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
    assert -1 < pyramid_loss(*torch.randn(2, 9, 3, 4, 4)) <= 0  # on the smallest grid too
    repeating, scrambled = cells[..., :4, :4].repeat(1, 1, 4, 4), cells.flip(2)
    assert pyramid_loss(cells, cells) < 2 * min(pyramid_loss(repeating, repeating), pyramid_loss(cells, scrambled))


def test_warp_is_scipys_interpolation():
    image, homography = texture(30), np.array([[1.2, 0.2, -9], [-0.1, 1.3, -5], [1e-3, 2e-3, 1]])
    y, x = np.mgrid[:12, :15]
    u, v, w = np.tensordot(np.linalg.inv(homography), [x, y, np.ones_like(x)], 1)
    expected = ndimage.map_coordinates(image[0].numpy(), [v / w, u / w], order=1)
    np.testing.assert_allclose(warp(image, torch.from_numpy(homography), 12, 15)[0], expected, atol=1e-5)


def test_blur_is_scipys():
    image = torch.rand(3, 9, 14)
    expected = ndimage.gaussian_filter(image.numpy(), 1.2, mode="nearest", radius=3, axes=(1, 2))
    np.testing.assert_allclose(blur(image, 1.2), expected, atol=1e-6)


@pytest.mark.parametrize("factor", [0.37, 1.5])
def test_a_resized_ramp_has_its_values_where_the_homography_says(factor):
    resized, homography = resize(pixel_grid(50, 70).sum(1).reshape(1, 50, 70), factor)
    found = sample(resized[None], project(homography, torch.tensor([[[20.0, 30.0]]])))
    assert found.item() == pytest.approx(50, abs=0.1)


@pytest.mark.parametrize("seed", range(3))
def test_generated_views_agree_under_their_homography_and_not_beside_it(seed, monkeypatch):
    monkeypatch.setattr(warps, "_shot", lambda view, rng: warps.photographed(view, rng, 0.5, 1.2))  # in even light
    rng, photograph = np.random.default_rng(seed), (texture(160) * 255).byte()
    batch = Crops([photograph], anchors(photograph, rng)[None], 64, False).batch(np.array([seed]), rng)
    made = [
        (*batch["views"][:, 0], batch["homography"][0]),
        (photograph, *held_out_pair(photograph, Change(tilt=1.5), rng)),
    ]
    for first, second, homography in made:
        points = pixel_grid(24, 24) + first.shape[1] // 2 - 12
        here = sample(first[None].float(), points[None]).flatten()
        shifts = torch.tensor([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]])[:, None]
        there = sample(second.float().expand(5, 1, -1, -1), project(homography, points) + shifts)[..., 0]
        likeness = np.corrcoef(here, there)[0, 1:]
        assert likeness.argmax() == 0
        assert likeness[0] > 0.75


def test_mutual_nearest_in_blocks_is_brute_force():
    torch.manual_seed(0)
    first, second = torch.randn(50, 4), torch.randn(37, 4)
    table = (first @ second.T).numpy()
    expected = [(i, j) for i, j in np.ndindex(50, 37) if table[i, j] == table[i].max() == table[:, j].max()]
    rows, columns, scores = mutual_nearest(first, second, block=7)
    assert list(zip(rows.tolist(), columns.tolist(), strict=True)) == expected
    np.testing.assert_allclose(scores, table[rows, columns], rtol=1e-5)


@pytest.mark.parametrize("seed", range(5))
def test_the_common_frame_undoes_any_view_and_enlarges_nothing(seed):
    view = about_the_centre(0, *np.random.default_rng(seed).uniform([0, 0.2, 1], [6, 4, 4]))[0]
    one, other = common_frame(view)
    torch.testing.assert_close(other @ view, one)
    assert torch.linalg.svdvals(torch.stack([one, other])).max() < 1 + 1e-9


@pytest.mark.parametrize(
    ("change", "search"),
    [
        ((2.0, 0.8), {"max_zoom": 1.4}),
        ((-0.7, 1.3), {"max_zoom": 1.4}),
        ((np.pi / 2, 0.3), {"max_zoom": 4, "max_tilt": 4, "rotations": 4}),
        ((-0.4, 1.0, 2.8), {"max_zoom": 1, "max_tilt": 4, "rotations": 4}),
    ],
)
def test_the_search_finds_the_rotation_zoom_and_tilt(change, search):
    view, homography = about_the_centre(128, *change)
    torch.manual_seed(0)
    first = Features(texture(128), 30 + 68 * torch.rand(50, 2))
    second = Features(fine_warp(first.image, homography, 128, 128), project(homography, first.points))
    params = MatchParams(scales=(1,), contrast=0, **{"max_zoom": 2, "max_tilt": 1, **search})
    found = find_view(raw_patches, first, second, params)
    torch.testing.assert_close(found, view, atol=0.03, rtol=0)
    torch.testing.assert_close(Pair("", 2, first, second, None, homography).true_view, view, atol=1e-4, rtol=0)
    assert accuracy(match(raw_patches, first, second, found, params), homography)["mma_1"] > 0.95


def test_with_contrast_matches_are_mutual_nearest_by_distance_and_fewer_are_false():
    torch.manual_seed(0)
    fading, whole = torch.linspace(0, 1, 96) ** 2, texture(192) - 0.5
    first, second = (Features(whole[:, top : top + 96, :96] * fading, 95 * torch.rand(150, 2)) for top in (0, 96))
    found, plain = (match(raw_patches, first, second, SAME_VIEW, MatchParams(scales=(1,), contrast=c)) for c in (1, 0))
    table = cdist(*(raw_patches(*each) * strength(each, 1)[:, None] for each in (first, second)))
    rows = [i for i, j in enumerate(table.argmin(1)) if table[:, j].argmin() == i]
    assert sorted(found.first.tolist()) == sorted(first.points[rows].tolist())
    assert len(rows) < len(plain.first) / 2  # the two images share nothing


@pytest.mark.parametrize("change", [(), (2, 1.3), (1, 1.3, 1.6)])
def test_refining_brings_near_misses_home_and_keeps_every_match(change, monkeypatch):
    monkeypatch.setattr(matching, "REFINED_AT_ONCE", 1000)
    view, homography = about_the_centre(96, *change)
    torch.manual_seed(0)
    points, misses = 30 + 36 * torch.rand(20, 2), torch.polar(torch.full((20,), 4.5), 7 * torch.rand(20))
    rough = Matches(points, project(homography, points) + torch.view_as_real(misses), torch.ones(20))
    images = texture(96), warp(texture(96), homography, 96, 96)
    refined = refine(raw_patches, images, rough, view, MatchParams(scales=(1, 0.5), refine=6))
    assert (accuracy(rough, homography)["mma_3"], accuracy(refined, homography)["mma_1"]) == (0, 1)
    assert sorted(refined.first.tolist()) == sorted(points.tolist())


def test_accuracy_counts_matches_within_each_radius_of_the_second_image():
    second = torch.tensor([[2, 2], [2, 5], [5, 6], [9, 9.0]])
    found = accuracy(Matches(torch.ones(4, 2), second, torch.ones(4)), torch.diag(torch.tensor([2, 2, 1.0])))
    assert found == {"mma_1": 0.25, "mma_3": 0.5, "mma_5": 0.75, "matches": 4, "right_matches": 2}


def test_a_keypoint_lies_at_the_centre_of_its_blob():
    pytest.importorskip("skimage")
    blob = (-(pixel_grid(40, 50) - torch.tensor([30, 17])).square().sum(1) / 18).exp().reshape(1, 40, 50)
    np.testing.assert_allclose(sift(blob).keypoints, [[30, 17]], atol=0.1)


def test_sift_is_matched_as_scikit_image_matches_it():
    feature = pytest.importorskip("skimage.feature")
    first, second = sift(texture(64)[:, :56]), sift(texture(64)[:, 8:].rot90(1, (1, 2)))
    expected = feature.match_descriptors(first.histograms.numpy(), second.histograms.numpy(), metric="cosine")
    assert len(expected) > 10
    np.testing.assert_array_equal(sift_matches(first, second).second, second.points[expected[:, 1]])
