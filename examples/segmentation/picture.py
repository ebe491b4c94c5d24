"""A tile from above, coloured by class."""

from pathlib import Path

import numpy as np
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from examples.segmentation.data import CLASSES

# The last is the colour of label -1.
_COLOURS = dict(zip([*CLASSES, "other"], ["#d9c9a3", "#1b9e77", "#d95f02", "#9a9a9a"], strict=True))


def draw(points: np.ndarray, truth: np.ndarray, predicted: np.ndarray, path: Path) -> None:
    order = np.argsort(points[:, 2])  # The highest points are drawn last.
    x, y, z = points[order].T
    shade = 1 - 0.3 * np.clip(z / max(z[-1], 1), 0, 1)[:, None]
    palette = np.array([to_rgb(colour) for colour in _COLOURS.values()])
    figure = Figure((9, 5.3), layout="constrained")
    panels = {"Prediction": predicted, "Truth": truth}
    for axes, (title, labels) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        colours = palette[labels[order]] * shade
        axes.scatter(x, y, s=min(3e5 / len(x), 20), c=colours, marker="s", linewidths=0)
        axes.set(title=title, aspect="equal")
        axes.margins(0)
        axes.set_axis_off()
    legend = [Patch(color=colour, label=name) for name, colour in _COLOURS.items()]
    figure.legend(handles=legend, loc="outside lower center", ncols=len(legend), frameon=False)
    figure.savefig(path, dpi=100)
