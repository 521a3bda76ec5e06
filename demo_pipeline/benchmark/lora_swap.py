"""What changing the active LoRA adds to the next image."""

import time
from collections.abc import Callable
from typing import Any

from peft import LoraConfig

NAMES = "abcd"
RANK = 32
TARGETS = ["to_q", "to_k", "to_v", "to_out.0"]


def swap_seconds(pipe: Any, generate: Callable[[], float]) -> dict[str, list[float]]:
    """From no adapter to a first one, on to new ones, and back to each. All are loaded beforehand."""
    for name in NAMES:
        pipe.unet.add_adapter(LoraConfig(r=RANK, target_modules=TARGETS, init_lora_weights=False), name)

    def swap(name: str) -> float:
        started = time.perf_counter()
        pipe.set_adapters(name)
        generate()
        swapped = time.perf_counter() - started
        return round(swapped - generate(), 2)

    first, *new = map(swap, NAMES)
    return {"first": [first], "new": new, "seen": list(map(swap, NAMES[:-1]))}
