from collections import Counter

import numpy as np
import pytest
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial.transform import Rotation
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge
from torch.distributions import Normal, kl_divergence

from sidmill.recipes.body_vae.capture import Capture, Frames, split
from sidmill.recipes.body_vae.evaluation import fit_pca, ridge
from sidmill.recipes.body_vae.generate import mannequin, surface_net
from sidmill.recipes.body_vae.network import Laplacian, kl_from_prior
from sidmill.recipes.body_vae.skinning import Rig, rotation_matrices


def random_rig(rng, vertices=7, joints=5):
    parents = [-1, *(int(rng.integers(joint)) for joint in range(1, joints))]
    weights = rng.dirichlet(np.ones(joints), vertices)
    arrays = (rng.normal(size=(vertices, 3)), [[0, 1, 2]], weights, parents, rng.normal(size=(joints, 3)))
    return Rig(*map(torch.tensor, arrays))


def test_rotations_match_scipy_from_no_turn_to_several():
    vectors = np.random.default_rng(0).normal(size=(6, 3)) * np.array([0, 1e-8, 1e-3, 1, 3, 10])[:, None]
    found = rotation_matrices(torch.tensor(vectors, dtype=torch.float32))
    np.testing.assert_allclose(found, Rotation.from_rotvec(vectors).as_matrix(), atol=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_skinning_matches_turning_each_vertex_about_each_ancestor(seed):
    rng = np.random.default_rng(seed)
    rig, poses, offsets = random_rig(rng), rng.normal(size=(2, 5, 3)), rng.normal(size=(2, 7, 3))
    template, _, weights, parents, joints = (tensor.numpy() for tensor in rig.tensors().values())
    expected = np.zeros((2, 7, 3))
    for frame, vertex, bone in np.ndindex(2, 7, 5):
        point, joint = template[vertex] + offsets[frame, vertex], bone
        while joint >= 0:
            point = Rotation.from_rotvec(poses[frame, joint]).apply(point - joints[joint]) + joints[joint]
            joint = parents[joint]
        expected[frame, vertex] += weights[vertex, bone] * point
    found = rig(rotation_matrices(torch.tensor(poses))).posed(torch.tensor(offsets))
    np.testing.assert_allclose(found, expected, atol=1e-10)


@pytest.mark.parametrize("seed", range(3))
def test_unskinning_gives_back_the_offsets(seed):
    rng = np.random.default_rng(seed)
    skin = random_rig(rng)(rotation_matrices(torch.tensor(rng.normal(0, 0.5, (4, 5, 3)))))
    offsets = torch.tensor(rng.normal(size=(4, 7, 3)))
    np.testing.assert_allclose(skin.offsets(skin.posed(offsets)), offsets, rtol=1e-4)


def test_unskinning_stays_bounded_where_a_twist_flattens_the_skin():
    halves, along_x = torch.full((1, 2), 0.5), torch.tensor([[0.0, 0, 0], [1, 0, 0]])
    rig = Rig(torch.ones(1, 3), torch.zeros(1, 3, dtype=torch.int64), halves, torch.tensor([-1, 0]), along_x)
    poses = torch.zeros(200, 2, 3)
    poses[:, 1, 0] = torch.linspace(3, torch.pi, 200)
    skin = rig(rotation_matrices(poses))
    assert skin.offsets(skin.skinned + 1).abs().max() < 30


def test_the_gradient_of_skinning_matches_finite_differences():
    rng = np.random.default_rng(0)
    skin = random_rig(rng, vertices=3)(rotation_matrices(torch.tensor(rng.normal(size=(2, 5, 3)))))
    assert torch.autograd.gradcheck(skin.posed, torch.tensor(rng.normal(size=(2, 3, 3)), requires_grad=True))


def test_the_laplacian_matches_a_loop_over_neighbours():
    faces = [[0, 1, 2], [0, 2, 3], [3, 2, 5], [5, 5, 1]]  # vertex 4 is in none, and the last is degenerate
    points = np.random.default_rng(0).normal(size=(2, 6, 3))
    expected = np.zeros_like(points)
    for vertex in range(6):
        if others := list({other for face in faces if vertex in face for other in face} - {vertex}):
            expected[:, vertex] = points[:, vertex] - points[:, others].mean(1)
    np.testing.assert_allclose(Laplacian(torch.tensor(faces), 6)(torch.tensor(points)), expected, atol=1e-12)


def test_kl_matches_torch_distributions():
    mean, log_variance = torch.tensor(np.random.default_rng(0).normal(0, 2, (2, 5, 4)))
    expected = kl_divergence(Normal(mean, (log_variance / 2).exp()), Normal(0.0, 1.0)).sum(1)
    np.testing.assert_allclose(kl_from_prior(mean, log_variance), expected, rtol=1e-6)


def test_pca_reconstructs_new_rows_as_scikit_learn_does():
    torch.manual_seed(0)
    rows = 3 + torch.randn(220, 150) / torch.arange(1, 151)
    exact = PCA(16, svd_solver="full").fit(rows[:200].numpy())
    expected = exact.inverse_transform(exact.transform(rows[200:].numpy()))
    error = (fit_pca(rows[:200], 16)(rows[200:]) - rows[200:]).norm()
    assert float(error) == pytest.approx(np.linalg.norm(expected - rows[200:].numpy()), rel=0.005)


def test_correctives_match_scikit_learns_ridge_without_the_root():
    torch.manual_seed(0)
    rotations, rows = rotation_matrices(torch.randn(50, 3, 3)), 2 + torch.randn(50, 6)
    features = rotations[:, 1:].flatten(1).numpy()
    (fit,) = ridge(rotations[:40], rows[:40], (0.1,))
    expected = Ridge(alpha=4).fit(features[:40], rows[:40].numpy()).predict(features[40:])
    np.testing.assert_allclose(fit(rotations[40:]), expected, atol=1e-4)


def volume(points, faces):
    return np.linalg.det(points[faces].astype(float)).sum() / 6


def test_the_surface_net_of_a_ball_faces_outward_and_has_its_volume():
    cells, faces = surface_net(np.linalg.norm(np.indices((21, 21, 21)) - 10, axis=0) < 8.2)
    assert volume(cells, faces) == pytest.approx(4 / 3 * np.pi * 8.2**3, rel=0.03)


def test_the_mannequin_is_one_closed_surface_of_a_persons_size():
    rig, _ = mannequin(2500)
    points, faces = rig.template.numpy(), rig.faces.numpy()
    edges = faces[:, [0, 1, 1, 2, 2, 0]].reshape(-1, 2)
    assert Counter(map(tuple, edges.tolist())) == Counter(map(tuple, edges[:, ::-1].tolist()))
    assert connected_components(coo_array((np.ones(len(edges)), tuple(edges.T))))[0] == 1
    assert len(points) - len(edges) / 2 + len(faces) == 2  # no handles: the legs do not touch
    assert 1700 < np.ptp(points[:, 1]) < 1800
    assert 55 < volume(points, faces) / 1e6 < 90  # litres
    assert rig.weights.argmax(1).unique().tolist() == list(range(22))


@pytest.mark.parametrize("frames", [12, 37, 499, 3000])
def test_held_out_frames_are_tracked_stretches_clear_of_the_other_roles(frames):
    valid = torch.arange(frames) % 11 != 3
    roles = {role: each.numpy() for role, each in split(valid, 10).items()}
    gap = min(10, int(valid.sum()) // 10)
    for one, other in (("train", "validation"), ("train", "test"), ("validation", "test")):
        assert abs(roles[one][:, None] - roles[other]).min() > gap
    for role in ("validation", "test"):
        assert valid[roles[role]].all()
        assert (np.diff(roles[role]) > 2).sum() <= 3
        assert len(roles[role]) == pytest.approx(int(valid.sum()) / 10, abs=4)


def test_a_batch_leaves_out_failed_frames_and_is_skipped_if_all_failed():
    numbers, valid = torch.arange(5), torch.tensor([True, False, False, True, True])
    data = Frames(Capture(None, numbers, numbers, valid), numbers[1:])
    assert data.batch(np.array([3, 0, 2]), None)[1].tolist() == [4, 3]
    assert data.batch(np.array([0, 1]), None) is None
