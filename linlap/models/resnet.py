"""Residual networks for small images (He et al., 2016), with torchvision's parameter names."""

from collections.abc import Callable, Sequence
from pathlib import Path

from torch import Tensor, nn

from linlap.files.checkpoints import load_checkpoint

Norm = Callable[[int], nn.Module]  # from the number of channels


class Block(nn.Module):
    """Two 3x3 convolutions and a shortcut, which is a 1x1 convolution where the shape changes."""

    def __init__(self, width_in: int, width: int, stride: int, norm: Norm = nn.BatchNorm2d) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(width_in, width, 3, stride, padding=1, bias=False)
        self.bn1 = norm(width)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.bn2 = norm(width)
        self.downsample: nn.Module = nn.Identity()
        if stride != 1 or width_in != width:
            projection = nn.Conv2d(width_in, width, 1, stride, bias=False)
            self.downsample = nn.Sequential(projection, norm(width))

    def forward(self, x: Tensor) -> Tensor:
        residual = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        return (residual + self.downsample(x)).relu_()


class ResNet(nn.Module):
    """A 3x3 stem, one stage of `blocks` blocks per width, average pooling and a linear head."""

    def __init__(
        self,
        blocks: int,
        num_classes: int,
        widths: Sequence[int] = (16, 32, 64),
        channels: int = 3,
        norm: Norm = nn.BatchNorm2d,
    ) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(channels, widths[0], 3, padding=1, bias=False)
        self.bn1 = norm(widths[0])
        self.stages = [f"layer{number + 1}" for number in range(len(widths))]
        width_in = widths[0]
        for name, width in zip(self.stages, widths, strict=True):
            first = Block(width_in, width, stride=1 if name == "layer1" else 2, norm=norm)
            rest = (Block(width, width, stride=1, norm=norm) for _ in range(blocks - 1))
            self.add_module(name, nn.Sequential(first, *rest))
            width_in = width
        self.fc = nn.Linear(width_in, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.bn1(self.conv1(x)).relu_()
        for name in self.stages:
            x = getattr(self, name)(x)
        return self.fc(x.mean(dim=(2, 3)))


def resnet8(num_classes: int = 100) -> ResNet:
    """Return the 8-layer CIFAR ResNet.

    >>> resnet8(10)(torch.zeros(2, 3, 32, 32)).shape
    torch.Size([2, 10])
    """
    return ResNet(1, num_classes)


def resnet20(num_classes: int = 100) -> ResNet:
    """Return the 20-layer CIFAR ResNet.

    >>> sum(weight.numel() for weight in resnet20().parameters())
    278324
    """
    return ResNet(3, num_classes)


def resnet32(num_classes: int = 100) -> ResNet:
    """Return the 32-layer CIFAR ResNet.

    >>> len(resnet32().layer3)
    5
    """
    return ResNet(5, num_classes)


def cifar_resnet18(num_classes: int = 100) -> ResNet:
    """Return ResNet-18 with a 3x3 stem and no pooling after it, for 32 x 32 images.

    >>> cifar_resnet18().fc
    Linear(in_features=512, out_features=100, bias=True)
    """
    return ResNet(2, num_classes, widths=(64, 128, 256, 512))


def digits_resnet(
    num_classes: int = 10, *, trained: bool = False, batch_norm: bool = True
) -> ResNet:
    """Return a 6-layer ResNet for grey 8 x 8 images.

    Args:
        num_classes: The number of outputs.
        trained: Whether to load the weights that ship with linlap, from training on `digits_data`.
        batch_norm: Whether it has batch normalisation. The trained network with it is calibrated
            already. The one without it, which `linlap demo` uses, is too sure of itself.

    >>> x, _ = linlap.models.digits_data()[0]
    >>> digits_resnet(trained=True).eval()(x[:4]).argmax(1)
    tensor([0, 1, 2, 3])
    """
    norm = nn.BatchNorm2d if batch_norm else nn.Identity
    model = ResNet(1, num_classes, widths=(12, 24), channels=1, norm=norm)
    if trained:
        name = "digits.safetensors" if batch_norm else "digits-no-norm.safetensors"
        load_checkpoint(model, Path(__file__).with_name(name))
    return model
