import pytest
import torch
from torch import nn


@pytest.fixture
def mlp():
    return nn.Sequential(
        nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 32, bias=False), nn.ReLU(), nn.Linear(32, 10)
    )


@pytest.fixture
def cnn():
    return nn.Sequential(
        nn.Conv2d(1, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU(inplace=True),
        nn.Conv2d(8, 12, (3, 2), stride=2, padding=1, bias=False, padding_mode="reflect"),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(240, 10),
    )


@pytest.fixture
def images(digits):
    return digits[:300].unsqueeze(1).to(torch.float32) / 16


@pytest.fixture
def pixels(images):
    return images.flatten(1)
