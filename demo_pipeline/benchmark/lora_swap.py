"""What changing the active LoRA adds to the next image."""

import time
from collections.abc import Callable
from typing import Any

from peft import LoraConfig

RANK = 32
TARGETS = ["to_q", "to_k", "to_v", "to_out.0"]


def swap_seconds(pipe: Any, generate: Callable[[], float]) -> dict[str, float]:
    """From no adapter to a first one, on to a second, and back to the first. All are loaded beforehand."""
    for name in ("a", "b"):
        pipe.unet.add_adapter(LoraConfig(r=RANK, target_modules=TARGETS, init_lora_weights=False), name)
    seconds = {}
    for label, name in (("first", "a"), ("new", "b"), ("seen", "a")):
        started = time.perf_counter()
        pipe.set_adapters(name)
        generate()
        swapped = time.perf_counter() - started
        seconds[label] = round(swapped - generate(), 2)
    return seconds
