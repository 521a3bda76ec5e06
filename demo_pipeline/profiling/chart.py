"""A profile as a picture: time by kind of operation, and the slowest modules, each against its floor."""

import io
from typing import Any

from matplotlib.figure import Figure

ROWS = 12


def chart(report: dict[str, Any]) -> bytes:
    figure = Figure(figsize=(13, 4.5), layout="constrained")
    for axes, group in zip(figure.subplots(1, 2), ("kinds", "modules"), strict=True):
        rows = report[group][:ROWS][::-1]
        places = range(len(rows))
        axes.barh(places, [row["us"] / 1e3 for row in rows], color="#76b900", label="measured")
        axes.barh(places, [row["floor_us"] / 1e3 for row in rows], 0.3, color="#333", label="at the device's limit")
        axes.set_yticks(places, [row["name"] or "(top level)" for row in rows], fontsize=8, parse_math=False)
        axes.set_xlabel("ms a call")
        axes.legend(loc="lower right")
    figure.suptitle(f"{report['component']} on {report['device']}, {report['backend']}")
    figure.savefig(png := io.BytesIO(), format="png")
    return png.getvalue()
