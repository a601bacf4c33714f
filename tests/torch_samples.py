"""Small PyTorch modules. The `samples` fixture imports them, so collection needs no torch."""

from collections import namedtuple
from dataclasses import dataclass

import torch
from torch import nn

X = torch.linspace(-1, 2, 16).reshape(2, 8)
Pair = namedtuple("Pair", "first second")


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(self, x)


@dataclass
class Prediction:
    scores: object
    skip: object
    label: str = "a constant"


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)
        self.register_buffer("level", torch.ones(2, 8))
        self.register_buffer("fixed", torch.ones(8))

    def forward(self, x, pair, store, rounds=1, mask=None, *, mode="sum"):
        for _ in range(rounds):
            x = self.layer(x).tanh()
        assert mask is None
        scores = getattr(torch, mode)(x + pair.second + self.level * self.fixed, 1)
        store["keys"][1:3] = x * 1.75
        self.level.mul_(0.375).add_(x)
        return Prediction(scores, pair.first)


@dataclass
class Past:
    keys: object = None


class Decoder(nn.Module):
    def forward(self, x, past):
        keys = x * 1.75
        past.keys = keys if past.keys is None else torch.cat([past.keys, keys])
        return (x @ past.keys.T).softmax(1) @ past.keys
