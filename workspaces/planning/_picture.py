"""A drawing of a plan. This module needs matplotlib, which is the ``plot`` extra."""

import io
import warnings

import numpy as np
from matplotlib import colormaps
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure

from ..config import format_size, parse_size
from ._buffers import Plan
from ._table import Table

_WIDTH, _HEIGHT = 11, 6.5
_MOST_OUTLINED = 3000


def draw(table: Table, plan: Plan, format: str) -> bytes:
    """Return a picture with time across, offsets up, and a box for each buffer."""
    unit = format_size(plan.size).split()[1]
    scale = parse_size(f"1 {unit}")
    figure = Figure(figsize=(_WIDTH, _HEIGHT), layout="constrained")
    axes = figure.add_subplot()
    start, end, size = (
        np.array(
            [(buffer.start, buffer.end, buffer.size / scale) for buffer in table.buffers], float
        )
        .reshape(-1, 3)
        .T
    )
    low = np.array(plan.offsets, float) / scale
    corners = [(start, low), (end, low), (end, low + size), (start, low + size)]
    boxes = PolyCollection(
        list(np.array(corners).transpose(2, 0, 1)),
        facecolors=colormaps["Set3"](np.arange(len(low)) % 12),
        edgecolors="0.3",
        linewidths=0.4 if len(low) <= _MOST_OUTLINED else 0,
    )
    axes.add_collection(boxes)
    axes.axhline(plan.lower_bound / scale, color="firebrick", linestyle="--", label="lower bound")

    first, last = (start.min(), end.max()) if len(low) else (0, 1)
    top = 1.08 * max(plan.size, 1) / scale
    inches = (end - start) / max(last - first, 1) * _WIDTH
    for b in np.flatnonzero(size / top * _HEIGHT > 0.14):
        label = "".join(c if c.isprintable() else "?" for c in table.ids[b])
        if inches[b] > 0.07 * (len(label) + 1):
            x, y = (start[b] + end[b]) / 2, low[b] + size[b] / 2
            axes.text(x, y, label, ha="center", va="center", fontsize=7, parse_math=False)

    axes.set(xlim=(first, last), ylim=(0, top), xlabel="step", ylabel=f"offset ({unit})")
    axes.set_title(
        f"{len(low):,} buffers in {format_size(plan.size)}, {plan.efficiency:.1%} efficient"
    )
    axes.legend(loc="upper right", frameon=False)
    picture = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # an id in a script without a font
        figure.savefig(picture, format=format, dpi=150)
    return picture.getvalue()
