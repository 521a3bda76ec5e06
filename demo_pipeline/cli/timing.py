"""Times each component without making the host wait for the GPU."""

import contextlib
import functools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch

from demo_pipeline.patch.methods import observed
from demo_pipeline.patch.roles import roles


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.spans: dict[str, list[tuple[Any, Any]]] = defaultdict(list)
        self.denoisers: set[str] = set()
        self.total_ms = 0.0

    @contextlib.contextmanager
    def timing(self, pipe: Any, prefix: str = "") -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for _, module, role in roles(pipe):
                if role.is_denoiser:
                    self.denoisers.add(prefix + role.name)
                stack.enter_context(observed(module, role.method, functools.partial(self._time, prefix + role.name)))
            started = time.perf_counter()
            yield
            self.total_ms += (time.perf_counter() - started) * 1000

    def _time(self, name: str, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        start = self._now()
        result = method(*args, **kwargs)
        self.spans[name].append((start, self._now()))
        return result

    def _now(self) -> Any:
        if self.device.type == "cpu":
            return time.perf_counter()
        return torch.cuda.current_stream(self.device).record_event(torch.cuda.Event(enable_timing=True))

    def rows(self) -> dict[str, float]:
        """Milliseconds for each component and for the whole. A denoiser's row counts its calls."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        rows = {
            f"{name} x {len(spans)}" if name in self.denoisers else name: sum(_elapsed(*span) for span in spans)
            for name, spans in self.spans.items()
        }
        return {name: round(ms, 2) for name, ms in (rows | {"Pipeline": self.total_ms}).items()}


def _elapsed(start: Any, end: Any) -> float:
    return (end - start) * 1000 if isinstance(start, float) else start.elapsed_time(end)


def table(rows: dict[str, float]) -> str:
    rule = f"|{'-' * 22}|{'-' * 16}|"
    lines = [f"| {name:^20} | {ms:>11.2f} ms |" for name, ms in rows.items()]
    return "\n".join([rule, f"| {'Module':^20} | {'Latency':^14} |", rule, *lines[:-1], rule, lines[-1], rule])
