"""A benchmark's rows as a picture: each contender's speed as a multiple of torch.compile's."""

import io
from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from demo_pipeline.errors import OptionError

PEER = "torch.compile"
COLOURS = {
    "eager": "#bbb",
    "plain-tensorrt": "#7aa6d8",
    PEER: "#555",
    "ours": "#76b900",
    "torch.compile+cache": "#9a7b4f",
    "ours-fast": "#e69f00",
    "ours-fp8": "#cc79a7",
}
BAR = 0.15


def speeds(rows: Sequence[dict[str, Any]]) -> dict[str, dict[str, float]]:
    """By case and contender, for the cases that the peer ran."""
    peers = {row["case"]: row["median_ms"] for row in rows if row["contender"] == PEER}
    if not peers:
        raise OptionError(f"the chart needs a case that {PEER} has run")
    return {
        case: {row["contender"]: peer / row["median_ms"] for row in rows if row["case"] == case}
        for case, peer in peers.items()
    }


def chart(rows: Sequence[dict[str, Any]]) -> bytes:
    cases, figure = speeds(rows), Figure(figsize=(10, 4), layout="constrained")
    axes = figure.subplots()
    for place, case in enumerate(cases.values()):
        names = [name for name in COLOURS if name in case]
        for index, name in enumerate(names):
            bar = axes.bar(place + (index - (len(names) - 1) / 2) * BAR, case[name], BAR, color=COLOURS[name])
            axes.bar_label(bar, fmt="%.2f", fontsize=7)
    axes.set_xticks(range(len(cases)), list(cases))
    axes.set_ylabel(f"Speed against {PEER}")
    cards = sorted({row["gpu"] for row in rows if row["case"] in cases})
    axes.set_title(f"Prompt to PIL image on {' and '.join(cards)}, with seeded weights")
    drawn = set[str]().union(*cases.values())
    keys = [Patch(color=colour, label=name) for name, colour in COLOURS.items() if name in drawn]
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    figure.savefig(png := io.BytesIO(), format="png")
    return png.getvalue()
