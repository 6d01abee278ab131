import re
from functools import partial

import numpy as np
import pytest
import torch
from scipy.special import softmax
from scipy.stats import entropy

from sidmill import InputError, engine
from sidmill.engine import Progress
from sidmill.params import parse
from sidmill.params.model import SemanticParams
from sidmill.tokenizer.network import Mlp, tokenizer_from_weights
from sidmill.tokenizer.recipe import Examples, SemanticIds
from sidmill.tokenizer.start import start_levels

START = Progress(0, 0, 4, 20)


def params_of(model=None, **train):
    return SemanticParams.parse(
        {
            "model": {"codebook_sizes": [16, 16, 16], **(model or {})},
            "train": {"epochs": 4, "batch_size": 128, **train},
            "runtime": {"progress": False},
        }
    )


@pytest.fixture
def examples(clustered):
    return Examples(clustered()[:550], clustered()[550:])


def started(examples, **model):
    torch.manual_seed(0)
    recipe = SemanticIds(params_of(model), examples)
    with torch.no_grad():
        recipe.initialize()
        recipe.start_epoch(START)
    return recipe


def trained(examples, folder, model=None, **train):
    return engine.train(partial(SemanticIds, examples=examples), params_of(model, **train), folder)


def curve(result, name):
    return [record.metrics[name] for record in result.history if name in record.metrics]


OPTIONS = [
    *({"train.optimizer": name} for name in ("sgd", "adagrad", "rmsprop")),
    {"train.optimizer": "adam", "train.weight_decay": 0.01},
    {"train.schedule": "constant", "train.warmup_epochs": 1},
    {"train.precision": "bf16"},
    {"model.loss": "l1"},
    {"model.layers": [32, 24], "model.latent_size": 8, "model.batch_norm": True},
    {"model.dropout": 0.1},
    {"model.codebook_update": "gradient"},
    {"model.beta": 1, "model.quantization_weight": 3},
    {"model.kmeans_init": False},
    {"model.level_epochs": [0, 1, 2]},
    {"model.reinit_every": 2},
    {"model.sinkhorn_epsilons": [0.05, 0, 0.003]},
    {"model.kl_weights": [0.1, 0.1, 0.1]},
    {"model.neighbour_weight": 0},
    {"model.anneal": 0},
    {"model.sample_per_code": 20},
]


@pytest.fixture(scope="module")
def plain(fit, clustered):
    return fit(clustered())


@pytest.mark.parametrize("option", OPTIONS, ids=str)
def test_each_option_changes_the_model_and_still_finds_the_clusters(fit, clustered, plain, option):
    release = fit(clustered(), option)
    assert release.manifest["files"]["tokenizer.safetensors"] != plain.manifest["files"]["tokenizer.safetensors"]
    assert release.metrics["explained_variance"] > 0.7


def test_the_lcrec_preset_has_its_shape_and_trains(fit, clustered):
    params = parse({"preset": "lcrec"})
    assert (params.model.layers[0], params.model.latent_size, params.train.epochs) == (2048, 32, 10_000)
    overrides = {"preset": "lcrec", "train.epochs": 1, "train.batch_size": 600, "model.codebook_sizes": [16] * 4}
    assert fit(clustered(), overrides).metrics["explained_variance"] > 0.7


def test_evaluation_changes_nothing(examples):
    recipe = started(examples, layers=[24], batch_norm=True).eval()
    before = {name: tensor.clone() for name, tensor in recipe.state_dict().items()}
    with torch.no_grad():
        recipe.evaluate(START)
    assert all(torch.equal(tensor, before[name]) for name, tensor in recipe.state_dict().items())


def test_the_frozen_tokenizer_gives_the_codes_and_error_that_evaluation_saw(examples, tmp_path):
    model = {"layers": [24], "batch_norm": True}
    best = trained(examples, tmp_path, model).best["best-loss"]
    tokenizer = tokenizer_from_weights(params_of(model).model, best.weights())
    assert 1 - len(np.unique(tokenizer.encode(examples.train), axis=0)) / 550 == pytest.approx(
        best.metrics["collision_rate"]
    )
    errors = tokenizer.errors(examples.heldout, tokenizer.encode(examples.heldout))
    assert errors.mean() / 16 / float(tokenizer.scale) ** 2 == pytest.approx(best.metrics["reconstruction"], rel=1e-3)


def test_evaluations_before_the_last_level_is_on_cannot_win(examples, tmp_path):
    result = trained(examples, tmp_path, {"level_epochs": [0, 1, 2], "anneal": 0})
    assert [len(curve(result, f"eval/codes_used_{level}")) for level in (1, 2, 3)] == [4, 3, 2]
    assert curve(result, "eval/ranked_loss") == curve(result, "eval/loss")[2:]
    assert result.best["best-loss"].metrics["loss"] == min(curve(result, "eval/loss")[2:])
    assert result.best["best-collision"].metrics["collision_rate"] == min(curve(result, "eval/collision_rate")[2:])


def test_evaluations_that_cannot_win_are_thinned_unless_their_times_are_given(examples, tmp_path):
    def evaluated(**train):
        result = trained(examples, tmp_path, {"anneal": 0.8}, epochs=20, batch_size=550, **train)
        return [record.step for record in result.history if "eval/loss" in record.metrics], result.last.weights()

    (steps, weights), (every, same) = evaluated(), evaluated(eval_every_steps=1)
    assert steps == [*range(1, 16, 2), *range(16, 21)] and every == [*range(1, 21)]
    assert all(torch.equal(weights[name], same[name]) for name in same)


def test_ending_before_the_last_level_is_on_is_refused(fit, clustered):
    with pytest.raises(InputError, match=r"Raise train.epochs"):
        fit(clustered(), {"model.level_epochs": [0, 5, 10]})


@pytest.mark.parametrize("level", [0, 1])
def test_dead_codes_are_revived(examples, level):
    recipe = started(examples)
    network = recipe.network
    with torch.no_grad():
        network.levels[level].vectors[:4] = 99
        network.levels[level].shares[:4] = 0
        if level == 0:
            network.router.offsets[:4] = -1e6
        assert recipe.evaluate(START)[f"codes_used_{level + 1}"] <= 12
        recipe.start_epoch(Progress(1, 5, 4, 20))
        assert recipe.evaluate(START)[f"codes_used_{level + 1}"] == 16


def test_the_kl_term_is_that_of_the_mean_soft_assignment_from_uniform(examples):
    recipe = started(examples, codebook_sizes=[8, 16, 16], kl_weights=[2])
    logits = recipe.network.router.logits(recipe.network.encoder(recipe.vectors[:128])).detach().numpy()
    expected = 2 * entropy(softmax(logits, 1).mean(0), np.full(8, 1 / 8))
    assert recipe.step({"rows": torch.arange(128)}, START)["kl"].item() == pytest.approx(expected, abs=1e-3)


def test_a_high_rate_trains_and_an_absurd_one_stops_with_advice(fit, clustered, plain):
    high = fit(clustered(), {"train.lr": 1e-2}).metrics
    assert high["explained_variance"] > plain.metrics["explained_variance"] - 0.02
    with pytest.raises(InputError, match=r"Lower train.lr \(now 30\)"):
        fit(clustered(), {"train.lr": 30})


def test_a_large_catalog_gets_no_router_unless_it_continues_from_one(fit, clustered, plain, tmp_path):
    large = {"model.router_up_to": 8}
    assert fit(clustered(), large).tokenizer.router is None
    assert fit(clustered(), large, previous=plain).tokenizer.router is not None
    fit(clustered(), out=tmp_path / "first")
    init = {"path": str(next((tmp_path / "first.work").glob("*/checkpoints")).parent), "modules": ["network"]}
    assert fit(clustered(), large | {"train.init": init}).tokenizer.router is not None


def test_the_staged_preset_switches_four_levels_on_and_restarts_the_first(fit, clustered, monkeypatch):
    starts = []

    def watched(network, sample, numbers, *more):
        starts.append(list(numbers))
        start_levels(network, sample, numbers, *more)

    monkeypatch.setattr("sidmill.tokenizer.recipe.start_levels", watched)
    values = {"model.codebook_sizes": [8] * 4, "train.epochs": 21, "train.batch_size": 1024}
    assert fit(clustered(), values, preset="staged").ids.shape[1] == 4
    assert [(call, levels) for call, levels in enumerate(starts) if levels] == [
        (0, [0]),
        (5, [1]),
        (10, [2]),
        (15, [3]),
        (17, [0]),
    ]


def test_a_collapsed_codebook_is_not_released_and_the_advice_cures_it(fit, clustered):
    shape = {"model.codebook_sizes": [256, 16], "model.items_per_code": None, "model.neighbour_weight": 0}
    hopeless = {"model.kmeans_init": False, "model.revive": False, "model.codebook_update": "gradient"}
    with pytest.raises(InputError, match="collapsed") as refusal:
        fit(clustered(width=1), shape | hopeless)
    advice = dict(re.findall(r"set ([\w.]+)=(\w+)", str(refusal.value)))
    assert advice == {"model.kmeans_init": "true", "model.revive": "true", "model.codebook_update": "mean"}
    assert fit(clustered(width=1), shape).metrics["codes_used"][0] > 128


@pytest.mark.parametrize(
    "model",
    [
        {"layers": [512, 256, 128]},
        {"layers": [512, 256, 128], "latent_size": None, "codebook_update": "gradient"},
        {"layers": [512, 256, 128], "batch_norm": True, "dropout": 0.1},
        {"layers": [2048, 1024, 512, 256, 128, 64]},
    ],
    ids=str,
)
def test_a_deep_encoder_trains_at_the_default_rate(fit, clustered, model):
    params = {"model.codebook_sizes": [32, 32, 32], "train.epochs": 2}
    vectors = clustered(width=128, clusters=32)
    linear = fit(vectors, params | {"model.latent_size": 32}).metrics
    deep = fit(vectors, params, model={"latent_size": 32} | model).metrics
    assert deep["codes_used"][0] >= 28
    assert deep["explained_variance"] > linear["explained_variance"] - 0.02


@pytest.mark.parametrize("batch_norm", [False, True])
def test_a_deep_network_can_start_as_a_linear_map_in_training_and_in_evaluation(batch_norm):
    torch.manual_seed(0)
    rows = torch.linalg.qr(torch.randn(200, 6)).Q * torch.arange(10.0, 70, 10)
    rows, out_of, mlp = rows - rows.mean(0), torch.randn(4, 3), Mlp([6, 20, 6, 4], 0, batch_norm)
    with torch.no_grad():
        mlp.start_linear(torch.eye(3, 6), out_of, rows[:, :3].square().mean(0))
    for training in (False, True):
        torch.testing.assert_close(mlp.train(training)(rows), rows[:, :3] @ out_of.T, atol=0.05, rtol=0)


def test_a_few_very_wide_vectors_make_a_small_model(fit):
    release = fit(np.random.default_rng(0).standard_normal((20, 65_536)).astype("f4"), {"train.epochs": 1})
    assert len(np.unique(release.ids, axis=0)) == 20
    assert release.tokenizer.encoder[0][0].shape == (20, 65_536)


def test_batch_norm_folds_into_the_linear_layers():
    mlp, rows = Mlp([5, 7, 3], 0, True), torch.randn(40, 5)
    mlp(rows * 3 + 1)
    (first, first_bias), (second, second_bias) = mlp.eval().folded()
    found = (rows.numpy() @ first.T + first_bias).clip(min=0) @ second.T + second_bias
    torch.testing.assert_close(torch.from_numpy(found), mlp(rows))


@pytest.mark.parametrize(
    "model", [{}, {"kind": "rqkmeans"}, {"codebook_update": "gradient", "sinkhorn_epsilons": [0.1]}]
)
def test_a_step_stays_on_its_device_and_never_waits_for_it(examples, model):
    """Tensors on the meta device hold no values, so reading one or mixing in a CPU tensor fails."""
    recipe = started(examples, **model)
    vectors = recipe.vectors.to("meta")
    recipe.to("meta").vectors = vectors
    losses = recipe.step({"rows": torch.arange(128, device="meta")}, START)
    assert {loss.device.type for loss in losses.values()} == {"meta"}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_trains_as_well_as_the_cpu(fit, clustered):
    found = [fit(clustered(), {"runtime.device": device}).metrics["explained_variance"] for device in ("cuda", "cpu")]
    assert found[0] == pytest.approx(found[1], abs=0.01)


@pytest.mark.parametrize("follows", [False, True], ids=["first", "with a parent"])
def test_a_fit_that_dies_mid_epoch_resumes_to_the_same_release(fit, clustered, plain, tmp_path, monkeypatch, follows):
    params = {"checkpoint.every_steps": 3, "model.dropout": 0.1, "model.level_epochs": [0, 1, 2]}
    vectors, options = np.concatenate([clustered(), clustered(200, seed=1)]), {"previous": plain if follows else None}
    unbroken = fit(vectors, params, **options)
    step, taken = SemanticIds.step, []

    def mortal(self, batch, progress):
        taken.append(progress.step)
        if len(taken) == 12:
            raise MemoryError
        return step(self, batch, progress)

    monkeypatch.setattr(SemanticIds, "step", mortal)
    with pytest.raises(MemoryError):
        fit(vectors, params, out=tmp_path / "out", **options)
    assert fit(vectors, params, out=tmp_path / "out", **options).manifest == unbroken.manifest
    assert taken[11:13] == [11, 9]


def test_training_can_start_from_another_runs_network(examples, tmp_path):
    first = trained(examples, tmp_path)
    moved = Examples(examples.train[:500] + 0.5, examples.heldout + 0.5)
    init = {"path": str(first.folder), "modules": ["network"]}
    best = trained(moved, tmp_path, init=init).best["best-loss"]
    tokenizer = tokenizer_from_weights(params_of().model, best.weights())
    errors = tokenizer.errors(moved.heldout, tokenizer.encode(moved.heldout))
    assert errors.mean() / 16 / float(tokenizer.scale) ** 2 == pytest.approx(best.metrics["reconstruction"], rel=1e-3)
