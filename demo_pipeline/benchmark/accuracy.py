"""How far each engine is from diffusers in fp32, next to how far PyTorch is in the engine's own dtype."""

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from demo_pipeline import status
from demo_pipeline.build.verify import relative_error
from demo_pipeline.patch.methods import observed
from demo_pipeline.patch.roles import roles


@torch.no_grad()
def engine_errors(pipe: Any, generate: Callable[[], object]) -> dict[str, dict[str, float]]:
    """Relative L2 of each engine's worst output, on the last call that `generate` makes to it."""
    last_calls = {}

    def record(name: str, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        last_calls[name] = args, kwargs, method(*args, **kwargs)
        return last_calls[name][-1]

    with contextlib.ExitStack() as stack:
        for _, module, role in roles(pipe):
            stack.enter_context(observed(module, role.method, functools.partial(record, role.name)))
        generate()

    torch.backends.cudnn.allow_tf32 = False
    errors = {}
    for _, module, role in roles(pipe):
        if status(pipe)[role.name].engine:
            args, kwargs, ours = last_calls[role.name]
            args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to(pipe.device), (args, kwargs))
            plain = copy.deepcopy(module)
            theirs = getattr(plain, role.method)(*args, **kwargs)
            args, kwargs = tree_map_only(torch.Tensor, _widen, (args, kwargs))
            exact = getattr(torch.nn.Module.float(plain), role.method)(*args, **kwargs)
            errors[role.name] = {"engine": _worst(ours, exact), "pytorch": _worst(theirs, exact)}
    return errors


def _widen(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor


def _worst(result: Any, exact: Any) -> float:
    return round(max(map(relative_error, tree_leaves(result), tree_leaves(exact))), 5)
