"""A plain PyTorch loop in a private run. The model tells apart the arms of a spiral.

python examples/plain_loop.py --write-spec run.yaml      # once, on the host
node host --run run.yaml --bind 0.0.0.0:7000
node invite ada
SWARM_JOIN=INVITATION python examples/plain_loop.py      # on each machine
"""

import argparse
import math
import time

import torch
from torch import Tensor, nn

from node import api

ARMS = 3


def build_model() -> nn.Module:
    return nn.Sequential(
        nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, ARMS)
    )


def draw_points(count: int) -> tuple[Tensor, Tensor]:
    """Each member needs data of its own: the same batches twice teach nothing more."""
    arm, radius = torch.randint(ARMS, (count,)), 0.1 + 0.9 * torch.rand(count)
    angle = 2 * math.pi * (arm / ARMS + radius) + 0.2 * torch.randn(count)
    return torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1), arm


def accuracy(model: nn.Module) -> float:
    points, arms = draw_points(4096)
    return float((model(points).argmax(1) == arms).float().mean())


def train(model: nn.Module, rounds: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    held_out, its_arms = draw_points(256)

    with api.join(model) as swarm:  # the model now holds the run's weights
        seen = {swarm.round}  # rounds in which nobody trained are skipped, so numbers may jump
        print(f"joined at round {swarm.round}: accuracy {accuracy(model):.1%}")
        while len(seen) <= rounds and not swarm.is_over:
            with torch.no_grad():  # a larger model would do this every few hundred steps
                swarm.report(nn.functional.cross_entropy(model(held_out), its_arms))
            points, arms = draw_points(128)
            loss = nn.functional.cross_entropy(model(points), arms)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            swarm.step(loss)
            seen.add(swarm.round)
            time.sleep(0.01)  # a toy would otherwise take a whole core

    print(f"left at round {swarm.round}: accuracy {accuracy(model):.1%}, {swarm.state_digest[:12]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train a small classifier in a private run.")
    parser.add_argument("--write-spec", metavar="FILE", help="write the run's spec, and stop")
    parser.add_argument("--rounds", type=int, default=3, help="how many to stay for")
    arguments = parser.parse_args()
    torch.seed()
    if arguments.write_spec:
        api.write_spec(build_model(), arguments.write_spec, name="spiral")
    else:
        train(build_model(), arguments.rounds)
