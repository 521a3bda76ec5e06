"""A robot policy that denoises a plan of actions. The loop stays in Python, and the network becomes an engine."""

import itertools
import math

import torch
from torch import Tensor, nn

from demo_pipeline import accelerate, status


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.modulation = nn.Linear(width, 2 * width)
        self.update = nn.Sequential(nn.Linear(width, 2 * width), nn.SiLU(), nn.Linear(2 * width, width))

    def forward(self, features: Tensor, condition: Tensor) -> Tensor:
        scale, shift = self.modulation(condition).chunk(2, 1)
        return features + self.update(self.norm(features) * (1 + scale) + shift)


class Denoiser(nn.Module):
    """Predicts the clean actions from noisy ones."""

    def __init__(self, horizon: int = 16, joints: int = 7, sensors: int = 32, width: int = 256, depth: int = 4) -> None:
        super().__init__()
        self.plan_shape = horizon, joints
        self.embed = nn.Linear(horizon * joints, width)
        self.condition = nn.Sequential(nn.Linear(sensors + 1, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU())
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.predict = nn.Linear(width, horizon * joints)

    def forward(self, actions: Tensor, noise_level: Tensor, observation: Tensor) -> Tensor:
        features = self.embed(actions.flatten(1))
        condition = self.condition(torch.cat([observation, noise_level], 1))
        for block in self.blocks:
            features = block(features, condition)
        return self.predict(features).view_as(actions)


def sample(denoiser: Denoiser, observation: Tensor, steps: int = 10) -> Tensor:
    """DDIM on a cosine schedule."""
    batch, angles = len(observation), [math.pi / 2 * step / steps for step in range(steps, -1, -1)]
    actions = torch.randn(batch, *denoiser.plan_shape, device=observation.device)
    for angle, following in itertools.pairwise(angles):
        clean = denoiser(actions, observation.new_full((batch, 1), angle), observation)
        kept = math.sin(following) / math.sin(angle)
        actions = torch.add(kept * actions, clean, alpha=math.cos(following) - kept * math.cos(angle))
    return actions


@torch.no_grad()
def main() -> None:
    denoiser = accelerate(Denoiser().eval(), build_static_batch=True, use_cuda_graph=True)
    for observation in torch.randn(10, 1, 32, device=denoiser.embed.weight.device):
        actions = sample(denoiser, observation)
    print(f"last plan {list(actions.shape)}, on {status(denoiser)['module'].runs_on}")  # noqa: T201


if __name__ == "__main__":
    main()
