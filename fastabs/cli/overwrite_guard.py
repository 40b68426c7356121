"""Protection of a command's files: no output overwrites an input, another output, or a concurrent update."""

import os
import sys
from contextlib import ExitStack, suppress
from functools import partial
from itertools import combinations, product
from pathlib import Path
from typing import Any

import typer
from typer.core import TyperCommand

from fastabs._utils.atomic_files import is_stream, lock_file
from fastabs._utils.errors import InputError


class OverwriteGuardCommand(TyperCommand):
    """Outputs are parameters from `make_output_option`. Inputs are the arguments and other FILE options."""

    def invoke(self, ctx: Any) -> Any:
        inputs, outputs = [], []
        for parameter in self.params:
            value = ctx.params.get(parameter.name)
            paths = [] if value is None else [*value] if isinstance(value, list | tuple) else [value]
            if parameter.name in ctx.meta.get("outputs", ()):
                outputs += [(parameter.name, Path(path)) for path in paths if not is_stream(path)]
            elif parameter.param_type_name == "argument" or parameter.metavar == "FILE":
                inputs += [(parameter.name, str(path)) for path in paths]
        for (_, first), (_, second) in combinations(outputs, 2):
            if first.resolve() == second.resolve():
                raise InputError(f"two outputs have the same path, {first}: use a separate file for each")
        with ExitStack() as locks:
            for (output_name, output), (input_name, source) in product(outputs, inputs):
                if not _overwrites_source(output, source):
                    continue
                # An updated model contains all data of the original, so it may replace it.
                if (input_name, output_name) != ("update", "output"):
                    raise InputError(f"the output {output} would overwrite the input {source}: use another path")
                if os.name == "posix":
                    notify = partial(print, f"fastabs: waiting for another update of {source}", file=sys.stderr)
                    locks.enter_context(lock_file(source, notify))
            return super().invoke(ctx)


def _overwrites_source(output: Path, source: str) -> bool:
    with suppress(OSError):
        if os.path.isfile(source) and output.resolve() == Path(source).resolve():  # Even while it is being replaced.
            return True
        source_stat = os.fstat(0) if source == "-" else os.stat(source)
        paths = (output, *output.absolute().parents, *output.resolve().parents)
        return any(os.path.samestat(path.stat(), source_stat) for path in paths)
    return False


def install_overwrite_guard(app: typer.Typer) -> None:
    for command in app.registered_commands:
        command.cls = OverwriteGuardCommand
    for group in app.registered_groups:
        if group.typer_instance is not None:
            install_overwrite_guard(group.typer_instance)
