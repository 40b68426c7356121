"""Figure creation and saving. Figures bypass pyplot, so they need no display and leave no global state."""

from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from fastabs._utils.atomic_files import FilePath, open_atomic
from fastabs._utils.validation import check_choice


def create_figure(
    columns: int = 1, *, rows: int = 1, size: tuple[float, float] = (7.5, 4.5)
) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=size, dpi=120, layout="constrained")
    panels = list(figure.subplots(rows, columns, squeeze=False).flat)
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    return figure, panels


def escape_label(label: object) -> str:
    """Return text that Matplotlib draws literally: without mathtext, and in a legend even if it starts with "_"."""
    text = str(label).replace("$", r"\$")
    return f" {text}" if text.startswith("_") else text


def draw_curve_with_band(
    axes: Axes, x: ArrayLike, y: ArrayLike, low: ArrayLike, high: ArrayLike, band_alpha: float = 0.15, **style: Any
) -> None:
    (line,) = axes.plot(x, y, **style)
    axes.fill_between(x, low, high, color=line.get_color(), alpha=band_alpha, linewidth=0)


def get_figure_format(path: FilePath) -> str:
    """Return the format for the extension of `path`, or PNG if it has none."""
    extension = Path(path).suffix[1:].lower() or "png"
    return check_choice("the plot's file extension", extension, FigureCanvasBase.get_supported_filetypes())


def save_figure(figure: Figure, path: FilePath) -> None:
    """Write a figure to a file atomically.

    Parameters
    ----------
    figure : matplotlib.figure.Figure
        Such as those that `fastabs.plots` returns.
    path : path
        The output file. Its extension, such as .png, .svg or .pdf, determines the format.

    Examples
    --------
    >>> from fastabs import plots
    >>> plots.save_figure(plots.step_curves({"agent": [[90, 40, 20]]}), "steps.png")
    """
    extension = get_figure_format(path)
    with open_atomic(path) as file:
        figure.savefig(file, format=extension)
