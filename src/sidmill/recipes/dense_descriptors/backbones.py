"""The first stages of two pretrained networks, with the tensor names of their published weights.

Later stages are left out: they cost the most, and tell what a thing is rather than where. Each backbone gives the
features at some points, from maps that are made once for a batch of images.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from sidmill.recipes.dense_descriptors.warps import sample


def _standardized(images: Tensor) -> Tensor:
    """By ImageNet's mean and spread of red, green and blue."""
    mean, spread = images.new_tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return (images - mean) / spread


def _nested(path: str, module: nn.Module) -> nn.Module:
    for name in reversed(path.split(".")):
        module = nn.ModuleDict({name: module})
    return module


class _FixedNorm(nn.BatchNorm2d):
    """It keeps its stored statistics, as a batch of a few crops would give poor ones."""

    def forward(self, maps: Tensor) -> Tensor:
        return functional.batch_norm(maps, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)


class _ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), _FixedNorm(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), _FixedNorm(outputs)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.extend([nn.Conv2d(inputs, outputs, 1, stride, bias=False), _FixedNorm(outputs)])

    def forward(self, maps: Tensor) -> Tensor:
        return (self.bn2(self.conv2(self.bn1(self.conv1(maps)).relu())) + self.downsample(maps)).relu()


class ResNet18(nn.Module):
    """Two of its four stages, named as in timm and torchvision."""

    features = 64 + 128

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), _FixedNorm(64)
        self.layer1 = nn.Sequential(_ResidualBlock(64, 64), _ResidualBlock(64, 64))
        self.layer2 = nn.Sequential(_ResidualBlock(64, 128), _ResidualBlock(128, 128))

    def forward(self, images: Tensor) -> list[Tensor]:
        stem = self.bn1(self.conv1(_standardized(images).contiguous(memory_format=torch.channels_last))).relu()
        first = self.layer1(functional.max_pool2d(stem, 3, 2, 1))
        return [first, self.layer2(first)]

    @staticmethod
    def read(maps: list[Tensor], points: Tensor) -> list[Tensor]:
        # A padded convolution centres each cell on its first pixel, not on its middle.
        return [sample(each, points + (stride - 1) / 2, stride) for each, stride in zip(maps, (4, 8), strict=True)]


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

    def __init__(self) -> None:
        super().__init__()
        self.embeddings = _nested("patch_embeddings.projection", nn.Conv2d(3, self.features, self.PATCH, self.PATCH))
        for name, count in (("cls_token", 1), ("position_embeddings", 1 + self.POSITIONS**2)):
            self.embeddings.register_parameter(name, nn.Parameter(torch.zeros(1, count, self.features)))
        self.encoder = _nested("layer", nn.Sequential(*(_TransformerBlock(self.features, 6) for _ in range(3))))

    def forward(self, images: Tensor) -> list[Tensor]:
        height, width = images.shape[2:]
        whole = functional.pad(_standardized(images), (0, -width % self.PATCH, 0, -height % self.PATCH), "replicate")
        cells = self.embeddings.get_submodule("patch_embeddings.projection")(whole)
        token, positions = (self.embeddings.get_parameter(name) for name in ("cls_token", "position_embeddings"))
        grid = positions[:, 1:].mT.unflatten(2, (self.POSITIONS, -1))
        placed = (cells + functional.interpolate(grid, cells.shape[2:], mode="bicubic")).flatten(2).mT
        tokens = torch.cat([(token + positions[:, :1]).expand(len(cells), -1, -1), placed], 1)
        return [self.encoder.get_submodule("layer")(tokens)[:, 1:].mT.unflatten(2, cells.shape[2:])]

    @classmethod
    def read(cls, maps: list[Tensor], points: Tensor) -> list[Tensor]:
        return [sample(maps[0], points, cls.PATCH)]


BACKBONES: dict[str, type[ResNet18 | Dinov2]] = {"resnet18": ResNet18, "dinov2": Dinov2}
