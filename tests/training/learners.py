"""fastai's real U-Net, on a narrow ResNet."""

from torch import nn
from torchvision.models.resnet import BasicBlock


def narrow_resnet(**_):
    def halving(inputs, outputs):
        skip = nn.Sequential(nn.Conv2d(inputs, outputs, 1, 2, bias=False), nn.BatchNorm2d(outputs))
        return nn.Sequential(BasicBlock(inputs, outputs, 2, skip))

    return nn.Sequential(
        *(nn.Conv2d(3, 8, 3, 2, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU()),
        nn.MaxPool2d(3, 2, 1),
        halving(8, 16),
        nn.Conv2d(16, 16, 3, 2, 1),
        nn.AdaptiveAvgPool2d(1),
    )
