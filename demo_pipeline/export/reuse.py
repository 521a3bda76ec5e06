"""Finds the inner part of a denoiser, whose result one step can hand on to later ones.

That result becomes further outputs, the kept values. A run that is given them skips all that only leads to them.
"""

import collections
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import onnx_ir as ir

from demo_pipeline.export.editing import CHANNELS_LAST, Before, ancestors, inputs
from demo_pipeline.export.segment import shape_at
from demo_pipeline.export.work import origin_of
from demo_pipeline.runtime.program import KEPT_PREFIX

MAX_SHARE = 0.9  # beyond this, a step that reuses saves too little
UNET_SHARE = 0.5  # only a UNet has a skip connection around so much of itself


class Split(NamedTuple):
    share: float  # of the arithmetic that is outside it
    last: ir.Node  # of the inner part
    ends: list[tuple[ir.Value, ir.Value | None]]  # each result, with the value that it is a change to, if any


def keep_inner_result(model: ir.Model, symbols: Mapping[str, int], share: float) -> None:
    """Take the split whose outer part is nearest to `share` of the arithmetic. A graph with none stays as it is."""
    graph = model.graph
    trunk = _trunk(graph)
    flops = {node: origin_of(node, symbols).flops for node in trunk}
    if len(graph.outputs) > 1 or not (total := sum(flops.values())):
        return
    shares = {node: each / total for node, each in flops.items()}
    splits = list(_at_skips(graph, shares))
    # A UNet's top level looks like a residual stream too, but splitting it as one gives far worse images.
    if not any(each.share < UNET_SHARE for each in splits):
        splits += _at_blocks(shares, symbols)
    splits = [each for each in splits if each.share < MAX_SHARE]
    if not splits:
        return
    split = min(splits, key=lambda each: abs(each.share - share))
    order = list(graph)
    later = order[order.index(split.last) + 1 :]
    op, outside = Before(later[0]), set(later)
    for number, (result, start) in enumerate(split.ends):
        readers = [(node, slot) for node, slot in result.uses() if node in outside]
        kept = op.Identity(result) if start is None else op.Sub(result, start)
        rebuilt = kept if start is None else op.Add(start, kept)
        for value in (kept, rebuilt):
            value.type, value.shape, value.meta[CHANNELS_LAST] = (
                result.type,
                result.shape,
                result.meta.get(CHANNELS_LAST),
            )
        for node, slot in readers:
            node.replace_input_with(slot, rebuilt)
        kept.name = f"{KEPT_PREFIX}{number}"
        graph.outputs.append(kept)


def _trunk(graph: ir.Graph) -> list[ir.Node]:
    """The nodes that depend on the values of the first input, which is the noisy sample."""
    reached, trunk = {graph.inputs[0]}, []
    for node in graph:
        if node.op_type != "Shape" and not reached.isdisjoint(inputs(node)):
            reached.update(node.outputs)
            trunk.append(node)
    return trunk


def _at_skips(graph: ir.Graph, shares: Mapping[ir.Node, float]) -> Iterator[Split]:
    """A UNet: where a skip connection is joined on, it brings fresh detail to a deep result that may be old."""
    position = {node: index for index, node in enumerate(shares)}
    for node in shares:
        makers = [maker for value in inputs(node) if (maker := value.producer()) and maker in position]
        if node.op_type == "Concat" and len(makers) == 2:
            deep = max(makers, key=position.__getitem__)
            outer = ancestors(graph.outputs, {deep})
            if len(deep.outputs) == 1:
                yield Split(sum(shares.get(each, 0) for each in outer), deep, [(deep.outputs[0], None)])


def _at_blocks(shares: Mapping[ir.Node, float], symbols: Mapping[str, int]) -> Iterator[Split]:
    """A transformer: between blocks only the residual streams are alive, and later blocks add to them."""
    last_reader = {value: node for node in shares for value in inputs(node)}
    alive: dict[ir.Value, tuple[tuple[int, ...], str]] = {}
    stops: dict[tuple[tuple[tuple[int, ...], str], ...], dict[float, tuple[ir.Node, list[ir.Value]]]]
    stops = collections.defaultdict(dict)
    for node, done in zip(shares, itertools.accumulate(shares.values()), strict=True):
        alive = {value: form for value, form in alive.items() if last_reader[value] is not node}
        for value in node.outputs:
            if value in last_reader:
                alive[value] = shape_at(value, symbols), str(value.dtype)
        if alive and all(value.shape is not None for value in alive):
            stops[tuple(sorted(alive.values()))].setdefault(done, (node, sorted(alive, key=alive.__getitem__)))
    # Less the widest gap, since a stream that is alone only before and after all the blocks offers no choice of depth.
    spans = {forms: sum(sorted(b - a for a, b in itertools.pairwise(each))[:-1]) for forms, each in stops.items()}
    lasting = [forms for forms, span in spans.items() if span > 0.25]
    if lasting:
        streams = min(lasting, key=lambda forms: (sum(math.prod(shape) for shape, _ in forms), -spans[forms]))
        *earlier, (end, (last, results)) = stops[streams].items()
        for done, (_, starts) in earlier:
            ends = [(result, start) for result, start in zip(results, starts, strict=True) if result is not start]
            yield Split(done + 1 - end, last, [*ends])
