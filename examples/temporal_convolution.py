"""A causal, dilated convolution network fed a chunk at a time. Its state is the samples that each layer still needs."""

import torch
from torch import Tensor, nn

from demo_pipeline import accelerate, status


class Block(nn.Module):
    def __init__(self, width: int, dilation: int) -> None:
        super().__init__()
        self.reach = 2 * dilation
        self.look_back = nn.Conv1d(width, 2 * width, 3, dilation=dilation)
        self.mix = nn.Conv1d(width, width, 1)

    def forward(self, features: Tensor, past: Tensor | None) -> tuple[Tensor, Tensor]:
        window = nn.functional.pad(features, (self.reach, 0)) if past is None else torch.cat([past, features], 2)
        signal, gate = self.look_back(window).chunk(2, 1)
        return features + self.mix(signal.tanh() * gate.sigmoid()), window[:, :, -self.reach :]


class TemporalConvolution(nn.Module):
    def __init__(self, channels: int = 8, width: int = 64, depth: int = 6) -> None:
        super().__init__()
        self.embed = nn.Conv1d(channels, width, 1)
        self.blocks = nn.ModuleList(Block(width, 2**layer) for layer in range(depth))
        self.predict = nn.Conv1d(width, channels, 1)

    def forward(self, chunk: Tensor, state: list[Tensor] | None = None) -> tuple[Tensor, list[Tensor]]:
        features, new_state = self.embed(chunk), []
        for layer, block in enumerate(self.blocks):
            features, past = block(features, state[layer] if state else None)
            new_state.append(past)
        return self.predict(features), new_state


@torch.no_grad()
def main() -> None:
    model = accelerate(TemporalConvolution().eval(), build_static_batch=True, use_cuda_graph=True)
    state = None
    for chunk in torch.randn(1, 8, 1600).split(16, 2):
        prediction, state = model(chunk, state)
    print(f"last chunk {list(prediction.shape)}, on {status(model)['module'].runs_on}")  # noqa: T201


if __name__ == "__main__":
    main()
