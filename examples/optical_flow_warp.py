"""Warps a frame's features towards the next frame, as optical-flow models do, and shows where `grid_sample` runs."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from demo_pipeline import accelerate
from demo_pipeline.profiling.report import profile


class FlowWarp(nn.Module):
    def __init__(self, width: int = 32, rounds: int = 3) -> None:
        super().__init__()
        self.features = nn.Conv2d(3, width, 3, padding=1)
        self.refiners = nn.ModuleList(nn.Conv2d(2 * width, 2, 3, padding=1) for _ in range(rounds))
        self.colours = nn.Conv2d(width, 3, 1)

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        source, target = self.features(first).relu(), self.features(second).relu()
        rows, columns = (torch.linspace(-1, 1, size, device=first.device) for size in first.shape[2:])
        grid, warped = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1), source
        for refine in self.refiners:
            grid = grid + 0.1 * refine(torch.cat([warped, target], 1)).permute(0, 2, 3, 1)
            warped = functional.grid_sample(source, grid, mode="bilinear", padding_mode="zeros", align_corners=True)
        return self.colours(warped)


@torch.no_grad()
def main() -> None:
    model = accelerate(FlowWarp().eval(), build_static_batch=True, use_cuda_graph=True)
    frames = torch.rand(2, 1, 3, 256, 448, device=model.colours.weight.device)
    report = profile(model, lambda: model(*frames))
    for row in [*report["placement"], *report["kinds"]]:
        print(row)  # noqa: T201


if __name__ == "__main__":
    main()
