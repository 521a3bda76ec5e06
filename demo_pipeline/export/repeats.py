"""Traces each distinct block once, and copies its nodes wherever the same block comes again with other weights."""

import collections
import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from demo_pipeline.export.architecture import architecture, base_tensors, layers
from demo_pipeline.export.call import CONSTANT_TYPES
from demo_pipeline.export.editing import DOMAIN, MODULE, WEIGHT_PREFIX, attributes, inputs

MIN_LAYERS = 6  # a smaller block is traced faster than it is marked


class First(NamedTuple):
    """The call of a block that was really traced."""

    number: int
    result: list[Any]
    spec: pytree.TreeSpec


class Template(NamedTuple):
    prefix: str
    taken: Sequence[ir.Value]
    members: list[ir.Node]
    made: list[ir.Value]


def mark(module: nn.Module) -> None:
    """Make a hollow module's trace put each new block between Enter and Exit, and a Repeat in place of the rest."""
    firsts: dict[Hashable, First] = {}
    owners = collections.Counter(map(id, base_tensors(module).values()))
    for prefix, parent, _ in layers(module):
        for name, block in parent.named_children() if isinstance(parent, nn.ModuleList) else ():
            is_untied = all(owners[id(tensor)] == 1 for tensor in base_tensors(block).values())
            if is_untied and len(list(block.modules())) >= MIN_LAYERS and not isinstance(block, nn.ModuleList):
                block.forward = functools.partial(_forward, firsts, f"{prefix}{name}.", block)


def _forward(firsts: dict[Hashable, First], prefix: str, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    leaves, spec = pytree.tree_flatten((args, kwargs))
    tensors = {id(leaf): leaf for leaf in leaves if isinstance(leaf, Tensor)}
    if not all(isinstance(leaf, (Tensor, torch.SymInt, *CONSTANT_TYPES)) for leaf in leaves):
        return type(block).forward(block, *args, **kwargs)
    settings = architecture(block)
    given = [
        (list(tensors).index(id(leaf)), leaf.shape, leaf.dtype) if id(leaf) in tensors else leaf for leaf in leaves
    ]
    key = settings, str(spec), repr(given)
    if first := firsts.get(key):
        return _assemble(first, _marker("Repeat", list(tensors.values()), _tensors(first.result), first.number, prefix))

    number = id(block) ^ hash(key)
    entered = _marker("Enter", list(tensors.values()), list(tensors.values()), number, prefix)
    marked = dict(zip(tensors, entered, strict=True))
    args, kwargs = pytree.tree_unflatten([marked.get(id(leaf), leaf) for leaf in leaves], spec)
    first = firsts[key] = First(number, *pytree.tree_flatten(type(block).forward(block, *args, **kwargs)))
    is_plain = all(isinstance(leaf, (Tensor, *CONSTANT_TYPES)) for leaf in first.result)
    if not is_plain or any(tensor._version for tensor in entered) or architecture(block) != settings:
        raise ValueError(f"{prefix[:-1]} does more than return tensors, so a copy of its nodes would not do")
    return _assemble(first, _marker("Exit", _tensors(first.result), _tensors(first.result), number, prefix))


def _tensors(leaves: list[Any]) -> list[Tensor]:
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def _marker(kind: str, taken: list[Tensor], like: list[Tensor], number: int, prefix: str) -> Sequence[Tensor]:
    shapes, dtypes = [tensor.shape for tensor in like], [tensor.dtype for tensor in like]
    settings: dict[str, Any] = {"number": number, "prefix": prefix}
    return torch.onnx.ops.symbolic_multi_out(f"{DOMAIN}::{kind}", taken, settings, dtypes=dtypes, shapes=shapes)


def _assemble(first: First, tensors: Sequence[Tensor]) -> Any:
    fresh = iter(tensors)
    return pytree.tree_unflatten(
        [next(fresh) if isinstance(leaf, Tensor) else leaf for leaf in first.result], first.spec
    )


def expand(model: ir.Model) -> None:
    """Replace the markers. They are met in order, so a block is whole by the time it is copied."""
    graph, weights = model.graph, {str(value.name): value for value in model.graph.inputs}
    entries: dict[int, ir.Node] = {}
    templates: dict[int, Template] = {}
    bypasses: list[ir.Node] = []
    for marker in [node for node in graph if node.domain == DOMAIN]:
        number, prefix = attributes(marker)["number"], attributes(marker)["prefix"]
        if marker.op_type == "Repeat":
            made = _copy(templates[number], marker, prefix, weights)
            ir.convenience.replace_all_uses_with(marker.outputs, made, replace_graph_outputs=True)
            graph.remove(marker, safe=True)
            continue
        bypasses.append(marker)
        if marker.op_type == "Enter":
            entries[number] = marker
        else:
            order = list(graph)
            members = order[order.index(entries[number]) + 1 : order.index(marker)]
            templates[number] = Template(prefix, entries[number].outputs, members, inputs(marker))
    for marker in bypasses:
        ir.convenience.replace_all_uses_with(marker.outputs, inputs(marker), replace_graph_outputs=True)
        graph.remove(marker, safe=True)
    model.opset_imports.pop(DOMAIN, None)


def _copy(template: Template, repeat: ir.Node, prefix: str, weights: dict[str, ir.Value]) -> list[ir.Value]:
    assert repeat.graph
    graph, own = repeat.graph, WEIGHT_PREFIX + template.prefix
    copies: dict[ir.Value | None, ir.Value | None] = dict(zip(template.taken, repeat.inputs, strict=True))

    def counterpart(value: ir.Value | None) -> Any:
        if value is None or not (value.is_graph_input() and str(value.name).startswith(own)):
            return copies.get(value, value)
        name = WEIGHT_PREFIX + prefix + str(value.name).removeprefix(own)
        if name not in weights:
            graph.inputs.append(weights.setdefault(name, ir.Value(name=name, type=value.type, shape=value.shape)))
        return weights[name]

    for node in template.members:
        operands = list(map(counterpart, node.inputs))
        if node.domain == DOMAIN:  # the Enter or Exit of a block within
            copies.update(zip(node.outputs, operands, strict=True))
            continue
        module = node.metadata_props.get(MODULE, "").replace(template.prefix[:-1], prefix[:-1], 1)
        copy = ir.node(node.op_type, operands, node.attributes, num_outputs=len(node.outputs))
        copy.metadata_props[MODULE] = module
        graph.insert_before(repeat, copy)
        for old, new in zip(node.outputs, copy.outputs, strict=True):
            new.type, new.shape, copies[old] = old.type, old.shape, new
    return list(map(counterpart, template.made))
