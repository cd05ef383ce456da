"""A member's program, whose model has what no gradient moves: a frozen random stem, a random
buffer, and BatchNorm over features that are far from standard. It draws its batches in forked
workers, and prints its own accuracy just before it leaves."""

import sys
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from node import api

FEATURES, CLASSES = 16, 4
CENTRES = torch.randn(CLASSES, FEATURES, generator=torch.Generator().manual_seed(0))
SCALES = torch.logspace(-2, 3, FEATURES)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.standardise = nn.BatchNorm1d(FEATURES)
        self.stem = nn.Linear(FEATURES, 64).requires_grad_(False)
        self.register_buffer("order", torch.randperm(64))
        self.body = nn.Sequential(
            nn.ReLU(), nn.Linear(64, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, CLASSES)
        )

    def forward(self, points):
        return self.body(self.stem(self.standardise(points))[:, self.order])


def draw(count):
    labels = torch.randint(CLASSES, (count,))
    return (CENTRES[labels] + 0.7 * torch.randn(count, FEATURES) + 5) * SCALES, labels


class Batches(IterableDataset):
    def __iter__(self):
        return (draw(64) for _ in range(50))


def accuracy(model):
    points, labels = draw(8192)
    try:
        return (model.eval()(points).argmax(1) == labels).float().mean().item()
    finally:
        model.train()


def train(model, last_round):
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    with api.join(model) as swarm:
        print(f"joined at round {swarm.round} with {accuracy(model)}", flush=True)
        while swarm.round < last_round and not swarm.is_over:
            for points, labels in DataLoader(Batches(), batch_size=None, num_workers=1):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(points), labels).backward()
                optimizer.step()
                if not swarm.is_over:
                    own = model.state_dict()
                    own = {name: value.clone() for name, value in own.items()}
                swarm.step()
                time.sleep(0.02)
    model.load_state_dict(own)
    print(f"left at round {swarm.round} with {accuracy(model)}")


if __name__ == "__main__":
    torch.seed()
    train(Classifier(), int(sys.argv[1]))
