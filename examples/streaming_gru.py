"""A noise suppressor that hears one frame of a spectrum at a time. Its state is a list with a tensor for each layer."""

import torch
from torch import Tensor, nn

from demo_pipeline import accelerate, status


class StreamingGRU(nn.Module):
    def __init__(self, bands: int = 64, width: int = 256, depth: int = 4) -> None:
        super().__init__()
        self.embed = nn.Linear(bands, width)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(depth))
        self.cells = nn.ModuleList(nn.GRUCell(width, width) for _ in range(depth))
        self.gains = nn.Linear(width, bands)

    def forward(self, frame: Tensor, state: list[Tensor] | None = None) -> tuple[Tensor, list[Tensor]]:
        features, new_state = self.embed(frame).tanh(), []
        for layer, (norm, cell) in enumerate(zip(self.norms, self.cells, strict=True)):
            new_state.append(cell(norm(features), state[layer] if state else None))
            features = features + new_state[-1]
        return frame * self.gains(features).sigmoid(), new_state


@torch.no_grad()
def main() -> None:
    model = accelerate(StreamingGRU().eval(), build_static_batch=True, use_cuda_graph=True)
    state = None
    for frame in torch.randn(100, 1, 64):
        cleaned, state = model(frame, state)
    print(f"last frame {list(cleaned.shape)}, on {status(model)['module'].runs_on}")  # noqa: T201


if __name__ == "__main__":
    main()
