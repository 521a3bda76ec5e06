"""What this device can do at best, measured with one large matmul and one large copy."""

from dataclasses import dataclass

import torch

from demo_pipeline.build.stopwatch import microseconds


@dataclass(frozen=True)
class Limits:
    tflops: float
    gigabytes_a_second: float

    def floor_us(self, flops: int, size: int) -> float:
        """The least time that this much arithmetic and memory traffic could take."""
        return max(flops / self.tflops / 1e6, size / self.gigabytes_a_second / 1e3)


def measure_limits(device: torch.device, dtype: torch.dtype) -> Limits:
    side, size = (4096, 2**28) if device.type == "cuda" else (512, 2**26)
    matrix = torch.randn(side, side, dtype=dtype, device=device, generator=torch.Generator(device))
    # Copying to new memory would time a CPU's page faults.
    source, target = torch.zeros(2, size, dtype=torch.uint8, device=device)
    tflops = 2 * side**3 / microseconds(lambda: matrix @ matrix.T, device) / 1e6
    return Limits(round(tflops, 3), round(2 * size / microseconds(lambda: target.copy_(source), device) / 1e3, 1))
