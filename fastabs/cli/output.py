"""Flags common to all commands, and table and JSON output."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

# Control characters, and the Unicode characters that reorder the text around them.
_TERMINAL_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def _check_output_path(path: Path | None) -> Path | None:
    """Reject a path in a missing directory before the command runs."""
    if path is not None and not path.parent.is_dir():
        raise typer.BadParameter(f"the directory {path.parent} does not exist")
    return path


def _check_plot_path(path: Path | None) -> Path | None:
    if path is not None:
        from fastabs.plots.figures import get_figure_format

        get_figure_format(path)
    return _check_output_path(path)


def make_output_option(*names: str, help: str, check: Callable[[Path | None], Path | None] = _check_output_path) -> Any:
    def register_output(context: typer.Context, parameter: typer.CallbackParam, path: Path | None) -> Path | None:
        context.meta.setdefault("outputs", []).append(parameter.name)  # For `OverwriteGuardCommand`.
        return check(path)

    return typer.Option(*names, help=help, metavar="FILE", dir_okay=False, readable=False, callback=register_output)


AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]
SeedFlag = Annotated[int, typer.Option("--seed", min=0, help="Random seed, for reproducible results.")]
Workers = Annotated[int | None, typer.Option("--workers", min=1, help="Number of threads. [default: all cores]")]
PlotFile = Annotated[
    Path | None, make_output_option("--plot", help="Save a plot (.png, .svg, .pdf).", check=_check_plot_path)
]


def escape_controls(value: object) -> str:
    """Return `value` as text in which each character that a terminal would interpret is a backslash escape."""
    return _TERMINAL_CONTROLS.sub(lambda match: ascii(match[0])[1:-1], str(value))


def print_json(result: Any) -> None:
    print(json.dumps(result, default=lambda array: array.tolist(), allow_nan=False))


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print cells literally, without parsing markup. An empty `header` omits the header row."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_header=bool(header), show_edge=False, pad_edge=False)
    for index, name in enumerate(header):
        table.add_column(Text(escape_controls(name)), justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(escape_controls(cell)) for cell in row))
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 200
    console.print(Text(escape_controls(title), style="bold"), table, "", sep="\n")
