"""Which axes of a call's tensors may vary, and over what range."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fractions import Fraction

from torch import Tensor

from demo_pipeline.options import Options

DEFAULT_MAX_BATCH = 4


@dataclass(frozen=True)
class Axis:
    """A multiple of one of the first tensor's sizes, rounded up as a strided convolution would."""

    symbol: str
    ratio: Fraction = Fraction(1)

    def size(self, sizes: Mapping[str, int]) -> int:
        return math.ceil(sizes[self.symbol] * self.ratio)

    def __str__(self) -> str:
        return self.symbol if self.ratio == 1 else f"{self.symbol}*{self.ratio}"


@dataclass(frozen=True)
class Shapes:
    axes: dict[str, list[int | Axis]]
    sizes: dict[str, int]  # as recorded
    ranges: dict[str, tuple[int, int]]  # of the symbols that vary
    pixels: int  # in one unit of height or width

    def at(self, sizes: Mapping[str, int]) -> dict[str, tuple[int, ...]]:
        sizes = {**self.sizes, **sizes}
        return {
            name: tuple(axis.size(sizes) if isinstance(axis, Axis) else axis for axis in axes)
            for name, axes in self.axes.items()
        }

    def varying(self, name: str) -> list[int]:
        axes = self.axes[name]
        return [index for index, axis in enumerate(axes) if isinstance(axis, Axis) and axis.symbol in self.ranges]

    def profile(self) -> list[dict[str, tuple[int, ...]]]:
        """The smallest, the recorded and the largest shapes."""
        least, most = ({symbol: bounds[end] for symbol, bounds in self.ranges.items()} for end in (0, 1))
        return [self.at(least), self.at({}), self.at(most)]

    def examples(self) -> list[dict[str, tuple[int, ...]]]:
        """Shapes to trace at, the most general first.

        A tracer freezes a size of 1. A UNet's branch for odd sizes is right for even ones too, but not the reverse.
        """
        plural = {symbol: max(2, self.sizes[symbol]) for symbol in self.ranges}
        odd = {symbol: self.sizes[symbol] | 1 for symbol in ("height", "width") if symbol in self.ranges}
        return [self.at(plural | odd), self.at(plural)] if odd else [self.at(plural)]

    def pattern(self) -> dict[str, str]:
        """The same for every call that one graph serves."""
        recorded = self.at({})
        return {
            name: "x".join(
                str(axis if at in self.varying(name) else recorded[name][at]) for at, axis in enumerate(axes)
            )
            for name, axes in self.axes.items()
        }

    def summary(self) -> dict[str, str]:
        """In the user's terms, such as height 512 or batch 1 to 4."""
        return {
            symbol: " to ".join(
                str(bound * (self.pixels if symbol in ("height", "width") else 1))
                for bound in self.ranges.get(symbol, [size])
            )
            for symbol, size in self.sizes.items()
        }

    def narrowings(self) -> list["Shapes"]:
        """Itself, then a fixed size, then a fixed batch as well: what to try when a model resists a range."""
        batch = {symbol: bounds for symbol, bounds in self.ranges.items() if symbol == "batch"}
        steps = [self.ranges, batch, {}]
        return [replace(self, ranges=ranges) for at, ranges in enumerate(steps) if ranges not in steps[:at]]


def infer_shapes(tensors: Mapping[str, Tensor], options: Options, pixels: int, guided: bool) -> Shapes:
    """The first tensor sets batch, height and width, or tokens; the others' axes are matched to those.

    A wrong match costs a second engine and never a wrong result, since each shape is verified on first sight.
    """
    lead = next((tensor for tensor in tensors.values() if tensor.ndim), None)
    sizes = {} if lead is None else {"batch": len(lead)}
    if lead is not None and lead.ndim >= 4 and pixels:
        sizes |= {"height": lead.shape[-2], "width": lead.shape[-1]}
    elif lead is not None and lead.ndim == 3 and guided:
        sizes["tokens"] = lead.shape[1]

    ranges = {}
    if sizes and not options.build_static_batch:
        # Guidance doubles the denoiser's batch.
        ranges["batch"] = (1, max(sizes["batch"], max(DEFAULT_MAX_BATCH, options.batch_size) * (2 if guided else 1)))
    if options.build_dynamic_shape and pixels:
        least, most = max(1, options.min_image_size // pixels), math.ceil(options.max_image_size / pixels)
        wanted = {"height": (least, most), "width": (least, most), "tokens": (max(1, least**2 // 4), most**2 // 4)}
        wanted = {symbol: bounds for symbol, bounds in wanted.items() if symbol in sizes}
        if all(low <= sizes[symbol] <= high for symbol, (low, high) in wanted.items()):
            ranges |= wanted
    ranges = {symbol: (low, high) for symbol, (low, high) in ranges.items() if low < high}
    return Shapes({name: _match(tensor, sizes) for name, tensor in tensors.items()}, sizes, ranges, pixels)


def _match(tensor: Tensor, sizes: Mapping[str, int]) -> list[int | Axis]:
    axes: list[int | Axis] = list(tensor.shape)
    if tensor.ndim >= 2 and tensor.shape[-2] == sizes.get("tokens"):
        axes[-2] = Axis("tokens")
    if axes and axes[0] == sizes["batch"]:
        axes[0] = Axis("batch")
    if tensor.ndim >= 4 and "height" in sizes:
        for power in sorted(range(-6, 7), key=abs):
            pair = [Axis(symbol, Fraction(2) ** power) for symbol in ("height", "width")]
            if [axis.size(sizes) for axis in pair] == axes[-2:]:
                axes[-2:] = pair
    return axes
