"""The architectures of linlap's own checkpoints, and the data that they take."""

from linlap.models.answers import MultipleChoice
from linlap.models.cifar import cifar_data
from linlap.models.digits import digits_data
from linlap.models.resnet import cifar_resnet18, digits_resnet, resnet8, resnet20, resnet32
from linlap.models.unet import UNet

__all__ = [
    "MultipleChoice",
    "UNet",
    "cifar_data",
    "cifar_resnet18",
    "digits_data",
    "digits_resnet",
    "resnet8",
    "resnet20",
    "resnet32",
]
