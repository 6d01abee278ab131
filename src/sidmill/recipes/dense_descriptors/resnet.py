"""The first two stages of ResNet-18, with the tensor names of timm and torchvision.

Later stages are left out: they cost the most, and tell what a thing is rather than where.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional


def standardized(images: Tensor) -> Tensor:
    """By ImageNet's mean and spread of red, green and blue."""
    mean, spread = images.new_tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return (images - mean) / spread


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
    """It takes `standardized` images, and gives a map for each stage."""

    features = 64 + 128
    cells = ((4, 1.5), (8, 3.5))  # each map's stride and shift: a padded convolution centres a cell on its first pixel

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), _FixedNorm(64)
        self.layer1 = nn.Sequential(_ResidualBlock(64, 64), _ResidualBlock(64, 64))
        self.layer2 = nn.Sequential(_ResidualBlock(64, 128), _ResidualBlock(128, 128))

    def forward(self, images: Tensor) -> list[Tensor]:
        stem = self.bn1(self.conv1(images.contiguous(memory_format=torch.channels_last))).relu()
        first = self.layer1(functional.max_pool2d(stem, 3, 2, 1))
        return [first, self.layer2(first)]
