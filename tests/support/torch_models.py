"""What the torch tests train."""

import torch
from torch import nn


class Net(nn.Module):
    """It has channels-last weights, batch norm, tied weights and a layer that is never used."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.norm = nn.Conv2d(2, 4, 2, bias=False), nn.BatchNorm2d(4)
        self.first, self.second, self.unused = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(2, 2)
        self.second.weight = self.first.weight
        self.double().to(memory_format=torch.channels_last)

    def forward(self, step):
        x = torch.randn(5, 2, 3, 3, generator=torch.Generator().manual_seed(step)).to(
            self.conv.weight.dtype
        )
        return (
            (self.second(self.first(self.norm(self.conv(x)).amax((2, 3))).tanh()) - 1)
            .square()
            .mean()
        )


class Lookup(nn.Embedding):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(9, 3, sparse=True, dtype=torch.float64)

    def forward(self, step):
        return super().forward(torch.tensor([step % 9, 2, 2, 7])).sin().sum()


def fit(model, optimizer, steps, scheduler=None):
    for step in steps:
        optimizer.zero_grad()
        model(step).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
    return model


def assert_same(model, expected, tolerance=1e-12):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=tolerance)
