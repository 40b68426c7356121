"""Layout of suite plots: a panel for each environment, and a line for each setting."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fastabs.plots.figures import create_figure, escape_label
from fastabs.rl.suites.results import SettingRuns, group_by_env, group_by_setting

_LEGEND_LINE_INCHES = 0.19


def create_suite_panels(rows: Any, title: str) -> tuple[Figure, list[tuple[Axes, list[SettingRuns]]]]:
    envs = group_by_env(group for group in group_by_setting(rows) if not group.fresh)
    height = max(4.0, 1 + _LEGEND_LINE_INCHES * max(map(len, envs.values())))
    figure, panels = create_figure(rows=len(envs), size=(10, min(height, 20) * len(envs)))
    for axes, name in zip(panels, envs, strict=True):
        axes.set_title(title if name is None else f"{name}\n{title}", parse_math=False)
    return figure, list(zip(panels, envs.values(), strict=True))


def get_line_style(index: int) -> dict[str, Any]:
    return {"color": f"C{index}", "linestyle": ["-", "--", ":", "-."][index // 10 % 4]}


def add_side_legend(axes: Axes) -> None:
    artists: list[Any] = [*axes.lines, *axes.containers]
    for artist in artists:
        if not (label := str(artist.get_label())).startswith(("_child", "_nolegend_")):  # Matplotlib's defaults.
            artist.set_label(escape_label(label))
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small")


def format_failures(group: SettingRuns) -> str:
    verb = "diverged" if group.diverged_count == group.failed_count else "failed"
    return f" ({group.failed_count} of {group.run_count} {verb})" if group.failed_count else ""
