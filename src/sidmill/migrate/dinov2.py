"""The backbone of `dense_descriptors` models that were stored with the preset `dinov2`. No new run takes it."""

import torch
from torch import Tensor, nn
from torch.nn import functional


def _nested(path: str, module: nn.Module) -> nn.Module:
    for name in reversed(path.split(".")):
        module = nn.ModuleDict({name: module})
    return module


class _TransformerBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.norm1, self.norm2 = heads, nn.LayerNorm(width, 1e-6), nn.LayerNorm(width, 1e-6)
        inputs = nn.ModuleDict({name: nn.Linear(width, width) for name in ("query", "key", "value")})
        self.attention = nn.ModuleDict({"attention": inputs, "output": _nested("dense", nn.Linear(width, width))})
        self.mlp = nn.ModuleDict({"fc1": nn.Linear(width, 4 * width), "fc2": nn.Linear(4 * width, width)})
        self.layer_scale1, self.layer_scale2 = (nn.ParameterDict({"lambda1": torch.ones(width)}) for _ in range(2))

    def forward(self, tokens: Tensor) -> Tensor:
        normed, inputs = self.norm1(tokens), self.attention["attention"].children()
        query, key, value = (layer(normed).unflatten(2, (self.heads, -1)).transpose(1, 2) for layer in inputs)
        mixed = functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        tokens = tokens + self.layer_scale1["lambda1"] * self.get_submodule("attention.output.dense")(mixed)
        hidden = functional.gelu(self.mlp["fc1"](self.norm2(tokens)))
        return tokens + self.layer_scale2["lambda1"] * self.mlp["fc2"](hidden)


class Dinov2(nn.Module):
    """Three of DINOv2-small's twelve blocks, named as in its file on Hugging Face."""

    features, PATCH, POSITIONS = 384, 14, 37
    cells = ((PATCH, 0.0),)

    def __init__(self) -> None:
        super().__init__()
        self.embeddings = _nested("patch_embeddings.projection", nn.Conv2d(3, self.features, self.PATCH, self.PATCH))
        for name, count in (("cls_token", 1), ("position_embeddings", 1 + self.POSITIONS**2)):
            self.embeddings.register_parameter(name, nn.Parameter(torch.zeros(1, count, self.features)))
        self.encoder = _nested("layer", nn.Sequential(*(_TransformerBlock(self.features, 6) for _ in range(3))))

    def forward(self, images: Tensor) -> list[Tensor]:
        height, width = images.shape[2:]
        whole = functional.pad(images, (0, -width % self.PATCH, 0, -height % self.PATCH), "replicate")
        cells = self.embeddings.get_submodule("patch_embeddings.projection")(whole)
        token, positions = (self.embeddings.get_parameter(name) for name in ("cls_token", "position_embeddings"))
        grid = positions[:, 1:].mT.unflatten(2, (self.POSITIONS, -1))
        placed = (cells + functional.interpolate(grid, cells.shape[2:], mode="bicubic")).flatten(2).mT
        tokens = torch.cat([(token + positions[:, :1]).expand(len(cells), -1, -1), placed], 1)
        return [self.encoder.get_submodule("layer")(tokens)[:, 1:].mT.unflatten(2, cells.shape[2:])]
