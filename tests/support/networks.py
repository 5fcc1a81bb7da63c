"""A network that Quench has never seen."""

from torch import nn


def residual(x, change):
    return x + change


class Stage(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mix = nn.LayerNorm(64), nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64))

    def forward(self, x, gain=1.0):
        return residual(x, gain * self.mix(self.norm(x)))


class Network(nn.Module):
    gain = 0.5

    def __init__(self):
        super().__init__()
        self.stem, self.stages = nn.Linear(16, 64), nn.ModuleList(Stage() for _ in range(12))

    def forward(self, x):
        x = self.stem(x)
        for stage in self.stages:
            x = stage(x, gain=self.gain)
        return x
