"""The body model of audio2photoreal (arXiv 2401.01885), for geometry alone."""

import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor, nn

from sidmill.engine import Headline, Progress, Watch
from sidmill.recipes.body_vae.capture import (
    MIN_FRAMES,
    SPLITS,
    Capture,
    Frames,
    chunks,
    joined,
    read_capture,
    split,
    write_capture,
)
from sidmill.recipes.body_vae.evaluation import (
    comparison,
    distances,
    linear_methods,
    on_device,
    ridge,
    suits_root_frame,
    unskinned,
)
from sidmill.recipes.body_vae.generate import generate
from sidmill.recipes.body_vae.network import Laplacian, Model, kl_from_prior, predict, ramp
from sidmill.recipes.body_vae.obj import write_obj
from sidmill.recipes.body_vae.params import FULL, MLP, BodyVaeParams
from sidmill.recipes.body_vae.simulate import from_bvh
from sidmill.recipes.body_vae.skinning import Rig
from sidmill.recipes.built_in import BuiltIn, Predictor, Tensors, restored

log = logging.getLogger("sidmill")


class BodyVae(BuiltIn):
    Params = BodyVaeParams
    presets: ClassVar = {"small": {}, "mlp": MLP, "full": FULL}
    watch: Mapping[str, Watch] = {"best-error": Watch("vertex_error")}

    def __init__(self, params: BodyVaeParams, prepared: Tensors) -> None:
        super().__init__(params, prepared)
        rig = Rig(*(prepared[name] for name in Rig.NAMES))
        self.capture = Capture(rig, prepared["rotations"], prepared["vertices"], prepared["valid"])
        self.training_frames = prepared["train"]
        self.frames = {name: prepared[name][prepared["valid"][prepared[name]]] for name in SPLITS}
        self.model: Model
        vars(self)["model"] = Model(rig, params.model)  # not registered, so that its modules' names have no prefix
        for name, module in self.model.named_children():
            self.add_module(name, module)
        self.laplacian = Laplacian(rig.faces, len(rig.template))

    def set_submodule(self, target: str, module: nn.Module, strict: bool = False) -> None:
        super().set_submodule(target, module, strict)
        self.model.set_submodule(target, module)

    @classmethod
    def prepare(cls, params: BodyVaeParams) -> Tensors:
        data = params.data
        parts = data.files.parts() if data.files else {"": cls.inputs(params)}
        paths = [path for each in parts.values() for path in each]
        if paths and (paths[0].is_dir() or paths[0].suffix.lower() == ".bvh"):
            capture, splits = from_bvh(parts, data.gap, params.seed)
        elif data.files:
            capture, splits = joined(parts)
        else:
            capture = read_capture(*paths) if paths else generate(data.frames, data.vertices, params.seed)
            splits = split(capture.valid, data.gap)
        counts = [int(capture.valid[frames].sum()) for frames in splits.values()]
        tracked = int(capture.valid.sum())
        log.info(
            "Frames of %d vertices: %d for training, %d for validation, %d for test, %d in gaps, %d failed.",
            *(len(capture.rig.template), *counts, tracked - sum(counts), len(capture.valid) - tracked),
        )
        columns = {"rotations": capture.rotations, "vertices": capture.vertices, "valid": capture.valid}
        return capture.rig.tensors() | columns | splits

    def data(self) -> Frames:
        return Frames(self.capture, self.training_frames)

    def initialize(self) -> None:
        params, frames = self.params.model, self.frames["train"]
        root_frame = (
            suits_root_frame(self.capture, frames, params.latent) if params.frame == "auto" else params.frame == "root"
        )
        basis, offsets = self.model.basis, unskinned(self.capture, frames, root_frame)
        # In the rest frame the model starts as the best linear baseline, unless it was given a basis.
        if len(basis.slopes) and not root_frame and not basis.directions.any():
            rotations, held = self.capture.rotations, self.frames["validation"]
            truth = unskinned(self.capture, held).mT.flatten(1)
            fits = ridge(rotations[frames], offsets.mT.flatten(1))
            basis.slopes.copy_(min(fits, key=lambda fit: float((fit(rotations[held]) - truth).norm())).slopes)
            offsets -= basis.by_pose(rotations[frames].to(self.device)).cpu()
        basis.fit(offsets.to(self.device), root_frame, least_scale=1e-6 * self.model.rig.size)

    def step(self, batch: tuple[Tensor, Tensor], progress: Progress) -> dict[str, Tensor]:
        (rotations, vertices), model, weights = batch, self.model, self.params.loss
        posed = model.posed(rotations)
        vertices = vertices.mT.contiguous().mT  # in memory as skinning lays out its results
        mean, log_variance = model.encode(posed, vertices)
        latent = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        error = (model.decode(posed, latent) - vertices) / model.basis.scale

        squares, laplacian = error.mT.square().sum(1), 3 * self.laplacian(error).square().mean()
        vertex = (squares if weights.vertex == "squared" else (squares + 1e-3).sqrt()).mean()
        kl = kl_from_prior(mean, log_variance).mean()
        loss = (
            vertex
            + weights.laplacian * ramp(progress.step, weights.laplacian_ramp_steps) * laplacian
            + weights.kl * ramp(progress.step, weights.kl_ramp_steps) * kl
        )
        return {"loss": loss, "vertex": vertex, "laplacian": laplacian, "kl": kl}

    def evaluate(self, progress: Progress) -> dict[str, Tensor]:
        frames = self.frames["validation"]
        return {
            "vertex_error": distances(self._reconstruction, self.capture, frames).mean(),
            "pose_alone": distances(self._pose_alone, self.capture, frames).mean(),
        }

    def pictures(self, progress: Progress) -> dict[str, np.ndarray]:
        rig = self.model.rig
        rotations, vertices = on_device(self.capture, _evenly_spaced(self.frames["validation"], 2))
        meshes = self._meshes(rotations, vertices)
        # Undoing the root's rotation turns every body to the viewer.
        upright = {name.replace("-", " "): (mesh @ rotations[:, 0]).cpu().numpy() for name, mesh in meshes.items()}
        truth = upright.pop("truth")
        return {"meshes": comparison(rig.template.cpu().numpy(), rig.faces.cpu().numpy(), truth, upright)}

    def headline(self) -> Headline:
        capture, (train, validation, test) = self.capture, self.frames.values()
        methods = linear_methods(capture, train, validation, self.params.model.latent)
        methods |= {"model": self._reconstruction, "pose_alone": self._pose_alone}
        errors = {name: float(distances(method, capture, test).mean()) for name, method in methods.items()}
        latents = [self.model.reconstruct(*on_device(capture, chunk))[1] for chunk in chunks(test, capture.rig)]
        details = {name: errors.pop(name) for name in ("pose_alone", "linear_pose_alone")}
        details["latent_rms"] = float(torch.cat(latents).square().mean().sqrt())
        details["root_frame"] = float(self.model.basis.root_frame)
        return Headline("vertex_error", False, errors.pop("model"), errors, details)

    @classmethod
    def predictor(cls, params: BodyVaeParams, weights: Tensors) -> Predictor:
        model = Model(Rig(*(weights[f"rig.{name}"] for name in Rig.NAMES)), params.model)
        return partial(predict, restored(model, params, weights))

    def example(self) -> dict[str, np.ndarray]:
        matrices = self.capture.rotations[self.frames["test"][0]].numpy()
        return {"poses": Rotation.from_matrix(matrices).as_rotvec().astype(np.float32)[None]}

    def export(self, folder: Path) -> None:
        frames, faces = _evenly_spaced(self.frames["test"], 3), self.model.rig.faces.cpu().numpy()
        for name, meshes in self._meshes(*on_device(self.capture, frames)).items():
            for frame, vertices in zip(frames.tolist(), meshes.cpu().numpy(), strict=True):
                write_obj(folder / f"frame-{frame:06d}-{name}.obj", vertices, faces)
        write_capture(folder / "example.npz", self.capture, self.capture.valid.nonzero()[: 3 * MIN_FRAMES, 0])

    def _reconstruction(self, rotations: Tensor, vertices: Tensor) -> Tensor:
        return self.model.reconstruct(rotations, vertices)[0]

    def _pose_alone(self, rotations: Tensor, _vertices: Tensor) -> Tensor:
        return self.model.animate(rotations)

    def _meshes(self, rotations: Tensor, vertices: Tensor) -> dict[str, Tensor]:
        return {
            "truth": vertices,
            "reconstruction": self._reconstruction(rotations, vertices),
            "pose-alone": self._pose_alone(rotations, vertices),
            "skinning-alone": self.model.rig(rotations).skinned,
        }


def _evenly_spaced(frames: Tensor, count: int) -> Tensor:
    """At most `count` of `frames`, evenly spaced."""
    return frames[torch.linspace(0, len(frames) - 1, count).long().unique()]
