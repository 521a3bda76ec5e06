"""Puts engines behind a plain module's `forward`, and takes them out again."""

import logging

import torch
from torch import nn

from demo_pipeline.build.target import choose_device, choose_target
from demo_pipeline.errors import OptionError
from demo_pipeline.options import Options, flag
from demo_pipeline.patch.component import Status, find_component
from demo_pipeline.patch.roles import Role
from demo_pipeline.patch.wary import WaryComponent

logger = logging.getLogger(__name__)

ROLE = Role("module", "forward", pixels=1, is_denoiser=False)


def attach(module: nn.Module, options: Options) -> None:
    for name in ("low_vram", "torch_fallback"):
        if getattr(options, name):
            raise OptionError(f"{flag(name)} is for a pipeline's components, and does not apply to one module")
    if isinstance(module, torch.jit.ScriptModule):
        raise TypeError("accelerate cannot export TorchScript: pass the module that it was made from")
    if type(module).forward is nn.Module.forward:
        raise TypeError(f"{type(module).__name__} has no forward method: accelerate the modules inside it")
    if (parameter := next(module.parameters(), None)) is None:
        raise TypeError(f"{type(module).__name__} has no parameters: accelerate the module that calls it")
    device = choose_device(options, parameter.device)
    target = choose_target(options, device)

    detach(module)
    if device != parameter.device:
        module.to(device)
    if not target.is_tensorrt and not options.onnx_export_only:
        logger.warning("the module is on the CPU: running its exported graph on ONNX Runtime")
    WaryComponent(module, ROLE, options)


def detach(module: nn.Module) -> None:
    if component := find_component(module, ROLE.method):
        component.remove()


def statuses(module: nn.Module) -> dict[str, Status]:
    component = find_component(module, ROLE.method)
    return {ROLE.name: component.status if component else Status("pytorch", "it was left out")}
