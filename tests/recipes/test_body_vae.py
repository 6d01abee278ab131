import json

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from scipy.spatial.transform import Rotation
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge

from sidmill.commands.train import train_recipe
from sidmill.engine import Progress
from sidmill.engine.initial_weights import initial_weights
from sidmill.errors import InputError
from sidmill.params import overlay
from sidmill.recipes import load
from sidmill.recipes.body_vae.capture import read_capture
from sidmill.recipes.body_vae.evaluation import PENALTIES, unskinned
from sidmill.recipes.body_vae.obj import write_obj
from sidmill.recipes.body_vae.recipe import BodyVae
from sidmill.recipes.models import parse

TINY = {
    "data": {"frames": 60, "vertices": 300},
    "model": {"latent": 4, "width": 16, "basis": 16},
    "loss": {"laplacian_ramp_steps": 6, "kl_ramp_steps": 9},
    "train": {
        "steps": 16,
        "batch_size": 8,
        "warmup_steps": 2,
        "schedule_every": 3,
        "eval_every_steps": 8,
        "ema": {"decay": 0.9},
    },
}
FULL_STEP = {"data": {"frames": 20, "vertices": 1000}, "train": {"batch_size": 2}}

SHORT = {
    "data": {"frames": 500, "vertices": 300},
    "model": {"latent": 8, "width": 32, "basis": 32},
    "train": {"steps": 60, "batch_size": 16, "lr": 1e-2, "warmup_steps": 10},
}


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("body_vae")
    train_recipe("body_vae", folder, SHORT)
    return folder


@pytest.fixture(scope="module")
def predict(out):
    return load(out)


@pytest.fixture(scope="module")
def example(out):
    return dict(np.load(out / "samples" / "example.npz"))


@pytest.fixture(scope="module")
def tiny():
    params = parse(BodyVae, TINY, "test")
    return params, BodyVae.prepare(params)


def started(params, prepared):
    torch.manual_seed(0)
    recipe = BodyVae(params, prepared)
    with torch.no_grad():
        recipe.initialize()
    return recipe


def losses(recipe, step):
    torch.manual_seed(0)
    found = recipe.step(recipe.data().batch(np.arange(8), None), Progress(0, step, 1, 16))
    return {name: value.item() for name, value in found.items()}


def read_obj(path):
    rows = [line.split() for line in path.read_text().splitlines()]
    return [np.array([row[1:] for row in rows if row[0] == kind], dtype) for kind, dtype in (("v", float), ("f", int))]


def test_a_short_training_removes_most_of_the_error_of_skinning(out):
    metrics = json.loads((out / "metrics.json").read_text())
    model, baselines = metrics["headline"]["model"], metrics["headline"]["baselines"]
    assert model < baselines["skinning"] / 2
    assert model < metrics["details"]["pose_alone"] / 2
    assert baselines["linear_pose_pca"] < baselines["pca"] < baselines["skinning"] / 2


def test_the_frame_is_the_one_in_which_the_offsets_are_simple(out):
    assert json.loads((out / "metrics.json").read_text())["details"]["root_frame"] == 0  # this cloth turns with limbs


@pytest.mark.parametrize("frame", ["rest", "root"])
def test_before_training_the_model_is_pca_in_its_frame(tiny, frame):
    recipe = started(
        parse(BodyVae, overlay(TINY, {"model.frame": frame, "model.correctives": "none"}), "test"), tiny[1]
    )
    rotations, vertices = (tiny[1][name][recipe.frames["train"]] for name in ("rotations", "vertices"))
    skin = recipe.model.rig(rotations)
    turns = rotations[:, :1] if frame == "root" else skin.matrices.permute(0, 3, 1, 2)
    rows = (turns.inverse() @ (vertices - skin.skinned)[..., None]).flatten(1).numpy()
    pca = PCA(4, svd_solver="full").fit(rows)
    offsets = torch.from_numpy(pca.inverse_transform(pca.transform(rows))).view(len(rows), -1, 3, 1)
    found = recipe.model.decode(posed := recipe.model.posed(rotations), recipe.model.encode(posed, vertices)[0])
    torch.testing.assert_close(found, skin.skinned + (turns @ offsets)[..., 0], atol=0.05, rtol=0)


def test_with_correctives_the_model_starts_as_the_validated_regression_and_pca_of_what_it_leaves(tiny):
    recipe = started(*tiny)
    (poses, rows), (held_poses, held_rows) = (
        (tiny[1]["rotations"][frames, 1:].flatten(1).numpy(), unskinned(recipe.capture, frames).mT.flatten(1).numpy())
        for frames in (recipe.frames["train"], recipe.frames["validation"])
    )
    fits = [Ridge(alpha=len(rows) * penalty).fit(poses, rows) for penalty in PENALTIES]
    best = min(fits, key=lambda fit: np.linalg.norm(fit.predict(held_poses) - held_rows))
    rotations = tiny[1]["rotations"][recipe.frames["validation"]]
    found = recipe.model.rig(rotations).offsets(recipe.model.animate(rotations)).mT.flatten(1)
    np.testing.assert_allclose(found.detach(), best.predict(held_poses), atol=0.05)
    components = PCA(4, svd_solver="full").fit(rows - best.predict(poses)).components_
    np.testing.assert_allclose(abs(components @ recipe.model.basis.directions[:4].numpy().T), np.eye(4), atol=0.01)


def test_a_model_from_before_the_regression_gets_none_added_when_training_starts_from_it(tiny):
    weights = started(*tiny).state_dict()
    recipe = BodyVae(*tiny)
    recipe.load_state_dict({name: each for name, each in weights.items() if name != "basis.slopes"}, strict=False)
    with torch.no_grad():
        recipe.initialize()
    assert weights["basis.slopes"].any()
    assert not recipe.model.basis.slopes.any()


@pytest.mark.parametrize(
    "names", [{"encoder": "mlp", "frame": "root"}, {"decoder": "mlp", "surface": "none"}, {"correctives": "none"}]
)
def test_components_combine_by_name_and_each_starts_from_its_own_file(tiny, names, tmp_path):
    params = parse(BodyVae, overlay(TINY, {"model": names}), "test")
    recipe, sources = started(params, tiny[1]), {}
    recipe.step(recipe.data().batch(np.arange(8), None), Progress(0, 12, 1, 16))["loss"].backward()
    modules = {"encoder", "decoder", "correctives", "surface"} - {key for key, name in names.items() if name == "none"}
    for name in modules:
        assert any(each.grad is not None and each.grad.any() for each in recipe.get_submodule(name).parameters())
        torch.save(recipe.get_submodule(name).state_dict(), tmp_path / f"{name}.pt")
        sources[name] = {"path": str(tmp_path / f"{name}.pt")}
    train = parse(BodyVae, {"train.module_init": sources}, "test").train
    expected = {name: tensor for name, tensor in recipe.state_dict().items() if name.split(".")[0] in modules}
    torch.testing.assert_close(initial_weights(BodyVae(params, tiny[1]), train), expected)


def test_the_picture_shows_bodies(out):
    red, _, blue = np.asarray(Image.open(next(out.rglob("meshes/*.png"))).convert("RGB"), int).transpose(2, 0, 1)
    assert 0.03 < (red > blue + 15)[:, : red.shape[1] // 3].mean() < 0.5


def test_the_weights_of_the_loss_ramp_by_step(tiny):
    recipe = started(*tiny)
    for step, laplacian, kl in ((0, 0, 0), (3, 0.3 / 2, 2e-4 / 3), (12, 0.3, 2e-4)):
        found = losses(recipe, step)
        assert found["loss"] == pytest.approx(found["vertex"] + laplacian * found["laplacian"] + kl * found["kl"])


def test_the_losses_are_the_same_in_metres_and_millimetres(tiny):
    params, prepared = tiny
    metres = prepared | {name: prepared[name] / 1000 for name in ("template", "joints", "vertices")}
    assert losses(started(params, metres), 12) == pytest.approx(losses(started(params, prepared), 12), rel=1e-3)


@pytest.mark.parametrize(("frame", "parts"), [("root", ["validation", "test"]), ("rest", ["test"])])
def test_held_out_frames_take_no_part_in_the_basis_but_to_choose_its_penalty(tiny, frame, parts):
    params, prepared = parse(BodyVae, overlay(TINY, {"model.frame": frame}), "test"), tiny[1]
    vertices = prepared["vertices"].clone()
    vertices[torch.cat([prepared[part] for part in parts])] = torch.nan
    assert losses(started(params, prepared | {"vertices": vertices}), 12) == losses(started(params, prepared), 12)


def test_geometry_stays_exact_under_bfloat16(tiny):
    recipe = started(*tiny)
    with torch.autocast("cpu", torch.bfloat16):
        halved = losses(recipe, 12)
    assert halved == pytest.approx(losses(recipe, 12), rel=0.01)


def test_decoding_the_latent_of_a_mesh_gives_its_reconstruction(predict, example):
    poses, truth = example["poses"], example["vertices"]
    mesh = predict({"poses": poses, "vertices": truth})
    alone = predict({"poses": poses})
    np.testing.assert_allclose(predict({"poses": poses, "latent": mesh["latent"]})["vertices"], mesh["vertices"])
    np.testing.assert_array_equal(mesh["faces"], example["faces"])
    assert abs(mesh["vertices"] - truth).mean() < abs(alone["vertices"] - truth).mean() / 2
    assert not alone["latent"].any()


def test_refining_a_latent_brings_the_mesh_nearer(out, predict, example):
    params = parse(BodyVae, overlay(SHORT, {"model.refine": 0}), "test")
    given = {name: example[name] for name in ("poses", "vertices")}
    meshes = [
        each(given)["vertices"] for each in (predict, BodyVae.predictor(params, load_file(out / "model.safetensors")))
    ]
    refined, plain = (np.linalg.norm(mesh - example["vertices"], axis=2).mean() for mesh in meshes)
    assert refined < plain


def test_moving_the_whole_body_moves_the_mesh_and_keeps_the_latent(predict, example):
    poses, truth = example["poses"][:1].copy(), example["vertices"][:1]
    before = predict({"poses": poses, "vertices": truth})
    turn, root, shift = Rotation.random(random_state=0), example["joints"][0], np.array([100.0, -20, 300])
    poses[0, 0] = turn.as_matrix() @ poses[0, 0]

    def moved(vertices):
        return turn.apply(vertices[0] - root)[None] + root + shift

    vectors = Rotation.from_matrix(poses[0]).as_rotvec().reshape(1, -1).tolist()
    after = predict({"poses": vectors, "vertices": moved(truth), "translation": [shift]})
    np.testing.assert_allclose(after["vertices"], moved(before["vertices"]), atol=0.02)
    np.testing.assert_allclose(after["latent"], before["latent"], atol=1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"poses": np.zeros((1, 24, 3))}, "the rig has 22 joints"),
        ({"poses": np.zeros(66)}, r"takes \(frames, 22, 3\)"),
        ({"poses": [[0, 1], [0]]}, "not an array of numbers"),
        ({"poses": np.zeros((1, 22, 3, 3))}, "frame 0, joint 0: not a rotation"),
        ({"latent": np.zeros((2, 8))}, r"takes \(1, 8\)"),
        ({"latent": np.full((1, 8), np.nan)}, "not a finite number"),
        ({"vertices": np.zeros((1, 5, 3))}, '"vertices" has shape'),
        ({"vertices": [], "latent": []}, "not both"),
        ({"trans": np.zeros((1, 3))}, 'takes no "trans"'),
    ],
)
def test_the_predictor_names_what_is_wrong_with_its_input(predict, change, message):
    with pytest.raises(InputError, match=message):
        predict({"poses": np.zeros((1, 22, 3))} | change)


def test_exported_meshes_are_those_of_the_predictor(out, predict):
    samples = out / "samples"
    first = min(samples.glob("*-pose-alone.obj"))
    mesh = predict(json.loads((samples / "input.json").read_text())["inputs"])
    vertices, faces = read_obj(first)
    np.testing.assert_allclose(vertices, mesh["vertices"][0], atol=0.02)
    np.testing.assert_array_equal(faces, mesh["faces"] + 1)
    assert len(list(samples.glob("*.obj"))) == 12


def test_the_exported_example_is_a_capture(out, example):
    np.testing.assert_array_equal(read_capture(out / "samples" / "example.npz").vertices, example["vertices"])


def test_an_obj_file_holds_one_mesh_and_counts_from_one(tmp_path):
    vertices, faces = [[0, 0, 0], [1.5, 0, 0], [0, -0.001234567, 0]], [[0, 1, 2]]
    write_obj(tmp_path / "a.obj", vertices, faces)
    assert (tmp_path / "a.obj").read_text() == "v 0 0 0\nv 1.5 0 0\nv 0 -0.001234567 0\nf 1 2 3\n"
    with pytest.raises(InputError, match="Give one frame"):
        write_obj(tmp_path / "b.obj", [vertices], faces)
