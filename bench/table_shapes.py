"""Tables of several shapes, read by fastabs and by polars on one thread. Run it as a module to print CPU times."""

import os

os.environ["POLARS_MAX_THREADS"] = "1"  # polars reads this when it is imported.

import sys
import tempfile
from pathlib import Path
from time import process_time

import numpy as np
import polars as pl

from fastabs import read_clicks

WORDS = np.array(["Oslo", "Lima", "Paris", "mobile", "tablet", "desktop", "new", "returning"])
SHAPES = (
    "mixed",
    "ids",
    "floats",
    "flags",
    "gaps",
    "unused text",
    "quoted",
    "many categories",
    "counts",
    "shop",
    "survey",
)


def make_columns(shape, rng, cells):
    """Return the columns besides the action and the reward."""

    def repeat_call(prefix, count, sample):
        return {f"{prefix}{index}": sample() for index in range(count)}

    rows = cells // {"floats": 40, "flags": 200, "unused text": 30, "gaps": 20, "counts": 24, "survey": 40}.get(
        shape, 9
    )
    seconds = 1_700_000_000 + rng.integers(30 * 86_400, size=rows)
    numbers = repeat_call("number", 3, lambda: rng.normal(size=rows).round(4))
    words = repeat_call("text", 3, lambda: rng.choice(WORDS, rows))
    match shape:
        case "mixed":
            return {"when": seconds.astype("datetime64[s]").astype(str)} | numbers | words
        case "ids":
            hashes = np.array([rng.bytes(16).hex() for _ in range(200)])
            return {"when": seconds, "p": rng.uniform(0.01, 1, rows)} | repeat_call(
                "text", 4, lambda: rng.choice(hashes, rows)
            )
        case "floats":
            return repeat_call("number", 30, lambda: rng.normal(size=rows))
        case "flags":
            return repeat_call("flag", 200, lambda: (rng.random(rows) < 0.1).astype(int))
        case "gaps":
            gaps = repeat_call(
                "gap", 12, lambda: np.where(rng.random(rows) < 0.3, np.nan, rng.integers(9999, size=rows) / 100)
            )
            return gaps | words | repeat_call("flag", 3, lambda: rng.random(rows) < 0.5)
        case "unused text":
            urls = np.array([f"https://shop.example/{rng.bytes(rng.integers(4, 40)).hex()}" for _ in range(5000)])
            return numbers | words | repeat_call("unused", 6, lambda: rng.choice(urls, rows))
        case "counts":
            return {"when": seconds * 1000} | repeat_call("count", 20, lambda: rng.geometric(0.01, rows))
        case "shop":
            prices = repeat_call("price", 2, lambda: rng.lognormal(3, 1, rows).round(2))
            dates = np.char.add((seconds * 1000).astype("datetime64[ms]").astype(str), "Z")
            return (
                {"when": dates, "p": rng.choice([0.05, 0.9], rows), "age": rng.integers(18, 90, rows)} | prices | words
            )
        case "survey":
            answers = np.array(["agree", "disagree", "strongly agree", "neither agree nor disagree"])
            return repeat_call("text", 36, lambda: rng.choice(answers, rows))
        case "quoted":
            names = np.array(["Zürich, CH", 'the "best" plan', "São Paulo, BR", "東京", "plain", "two\nlines"])
            return numbers | repeat_call("text", 4, lambda: rng.choice(names, rows))
    return numbers | words | {"text_user": np.char.add("u", rng.integers(rows // 20, size=rows).astype(str))}


def write_table(shape, path, cells):
    """Write a table, and return functions that read it with fastabs and with polars."""
    rng = np.random.default_rng(0)
    frame = pl.DataFrame(make_columns(shape, rng, cells)).fill_nan(None)
    frame = frame.with_columns(item=rng.integers(80, size=len(frame)), click=rng.integers(2, size=len(frame)))
    frame.write_csv(path) if path.suffix == ".csv" else frame.write_ndjson(path)
    names = [name for name in frame.columns if not name.startswith("unused")]
    roles = {"action": "item", "reward": "click", "time": "when", "propensity": "p"}
    roles = {role: name for role, name in roles.items() if name in names}
    context = [name for name in names if name not in roles.values()]
    overrides = {name: pl.Categorical for name in names if name.startswith("text")}

    def read_with_polars():
        """polars does less: it checks nothing, leaves dates as text, and builds no feature matrix."""
        if path.suffix == ".csv":
            return pl.read_csv(path, columns=names, schema_overrides=overrides)
        return pl.scan_ndjson(path, schema_overrides=overrides).select(names).collect()

    return lambda: read_clicks(path, workers=1, context=context, **roles), read_with_polars


def measure_cpu_seconds(function):
    start = process_time()
    function()
    return process_time() - start


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        for shape in sys.argv[1:] or SHAPES:
            for suffix, cells in ((".csv", 4_000_000), (".jsonl", 2_000_000)):
                readers = write_table(shape, Path(directory, "log").with_suffix(suffix), cells)
                ours, peer = np.min([[*map(measure_cpu_seconds, readers)] for _ in range(4)], axis=0)
                print(f"{shape:16}{suffix:7} fastabs {ours:.3f} s, polars {peer:.3f} s, ratio {peer / ours:.2f}")
