"""Run a page's snippets, and refresh its outputs and images: `python -m tools.pages PAGE...`.

A page's `python` blocks, and the `fastabs` commands in its `sh` blocks, run in order in a directory that
initially contains only `examples/`. An `output` block shows the standard output of the preceding block. The
line above a block may contain one of two directives:

    <!-- test with: --runs 2 -->       The tests append these flags to its commands, to shorten them.
    <!-- needs: DIRECTORY/FILE -->     The block reads this public data file, and is skipped if it is missing.
"""

import contextlib
import io
import re
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from markdown_it import MarkdownIt

from fastabs.cli.main import run

ROOT = Path(__file__).parents[1]
DATA_DIRECTORY = ROOT.parent / "shared" / "data"


@dataclass(frozen=True)
class Block:
    language: str
    text: str
    lines: slice  # Line range in the page, without the fences.
    test_flags: str
    required_file: Path | None

    @property
    def commands(self) -> list[list[str]]:
        """The argument list of each line of a shell block."""
        lines = self.text.replace("\\\n", " ").splitlines() if self.language == "sh" else []
        return [argv for line in lines if (argv := shlex.split(line, comments=True))]


def parse_blocks(page: Path) -> list[Block]:
    """Return all fenced and indented code blocks. An indented block has no language."""
    text = page.read_text(encoding="utf-8")
    lines, blocks = text.splitlines(), []
    for token in MarkdownIt().parse(text):
        if token.type in ("fence", "code_block"):
            first, last = token.map
            directives = dict(re.findall(r"<!-- (test with|needs): (.+) -->", lines[first - 1]))
            required_file = DATA_DIRECTORY / directives["needs"] if "needs" in directives else None
            blocks.append(
                Block(
                    token.info,
                    token.content,
                    slice(first + 1, last - 1),
                    directives.get("test with", ""),
                    required_file,
                )
            )
    return blocks


def find_images(page: Path) -> list[Path]:
    return [page.parent / name for name in re.findall(r"!\[.*?\]\((.+?)\)", page.read_text(encoding="utf-8"))]


def make_anchor(heading: str) -> str:
    """Return the URL fragment for `heading`."""
    return re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")


def run_page(page: Path, *, use_test_flags: bool) -> Iterator[tuple[Block, str]]:
    """Run a page in the working directory. Yield each `output` block with the actual output."""
    shutil.copytree(ROOT / "examples", "examples", dirs_exist_ok=True)
    namespace: dict[str, Any] = {"__name__": "__main__"}
    stdout = None
    for block in parse_blocks(page):
        if block.language == "output" and stdout is not None:
            yield block, "\n".join(map(str.rstrip, stdout.splitlines())).strip("\n") + "\n"
        elif block.required_file and not block.required_file.exists():
            stdout = None
        else:
            with contextlib.redirect_stdout(io.StringIO()) as stream:
                _run_block(page, block, namespace, block.test_flags.split() if use_test_flags else [])
            stdout = stream.getvalue()


def _run_block(page: Path, block: Block, namespace: dict[str, Any], flags: list[str]) -> None:
    if block.required_file:
        shutil.copy(block.required_file, ".")
    if block.language == "python":
        source = "\n" * block.lines.start + block.text  # Tracebacks then use the page's line numbers.
        exec(compile(source, page, "exec"), namespace)
    for argv in block.commands:
        if argv[0] == "fastabs" and run([*argv[1:], *flags]):
            raise RuntimeError(f"{page}, line {block.lines.start}: {shlex.join(argv)} failed")


def refresh_page(page: Path) -> None:
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        outputs = list(run_page(page, use_test_flags=False))
        for image in find_images(page):
            if Path(image.name).exists():
                shutil.copy(image.name, image)
    lines = page.read_text(encoding="utf-8").splitlines(keepends=True)
    for block, stdout in reversed(outputs):
        lines[block.lines] = [stdout]
    page.write_text("".join(lines), encoding="utf-8")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        refresh_page(Path(name).resolve())
