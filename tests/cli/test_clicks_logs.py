import gzip
import os
import resource
import shlex
import signal
import subprocess
import sys
import threading

import numpy as np
import pandas as pd
import pytest

from fastabs import SyntheticClicks, load, read_clicks
from fastabs._utils.atomic_files import lock_file

COMMAND = [sys.executable, "-m", "fastabs", "clicks"]
LINE = b"1 id-1 0 |user 1 |id-1\n"


@pytest.mark.parametrize("format", ["r6b", "r6a"])
def test_synth_info_and_convert_agree(cli, tmp_path, format):
    day, converted = tmp_path / "day.gz", tmp_path / "day.parquet"
    assert "synthetic" in cli("clicks", "synth", "-o", day, "--events", 500, "--format", format).out
    log = SyntheticClicks(500, format=format, seed=0).log()
    info = cli("clicks", "info", day, "--json").json
    counts = [info[name] for name in ("events", "clicks", "actions", "features")]
    assert counts == [500, log.rewards.sum(), len(log.action_ids), len(log.features)]
    assert cli("clicks", "convert", day, "-o", converted, "--json").json["events"] == 500
    assert read_clicks(converted) == log
    assert cli("clicks", "info", converted, "--json").json == info


def test_info_applies_table_flags(cli, tmp_path):
    (path := tmp_path / "log.csv").write_text("a,r,x1,x2,y\n1,1,u,1,2\n2,0,v,3,4\n2,?,w,3,4\n")
    flags = ["--action", "a", "--reward", "r", "--context", "x1,x2", "--context", "y", "--categories", "y"]
    failure = cli("clicks", "info", path, *flags)
    assert (failure.status, failure.err.count("\n")) == (2, 1) and "line 4" in failure.err
    result = cli("clicks", "info", path, *flags, "--on-error", "skip", "--json")
    assert (result.json["events"], result.json["features"], result.json["skipped"]) == (2, 5, 1)
    assert result.err == f"fastabs: skipped 1 bad line of {path}\n"


@pytest.mark.parametrize("command", [["synth", "--events", "5000"], ["convert", "day"]])
def test_write_error_preserves_existing_output(command, tmp_path):
    SyntheticClicks(5000, seed=0).write(tmp_path / "day")
    (tmp_path / "out").write_text("earlier")
    result = subprocess.run(
        [*COMMAND, *command, "-o", "out"],
        cwd=tmp_path,
        capture_output=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)),
    )
    assert (result.returncode, result.stderr.count(b"\n")) == (2, 1), result.stderr
    assert (tmp_path / "out").read_text() == "earlier"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["day", "out"]


def test_synth_appends_to_redirected_stdout(tmp_path):
    SyntheticClicks(5, seed=0).write(tmp_path / "day")
    (tmp_path / "out").write_bytes(LINE)
    with (tmp_path / "out").open("ab") as stream:
        subprocess.run([*COMMAND, "synth", "--events", "5", "-o", "/dev/stdout"], stdout=stream, check=True)
    assert (tmp_path / "out").read_bytes() == LINE + (tmp_path / "day").read_bytes()


def test_info_escapes_unencodable_characters(tmp_path):
    (path := tmp_path / "Zürich").write_bytes(LINE)
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    result = subprocess.run([*COMMAND, "info", path], env=ascii_only, capture_output=True, check=True)
    assert rb"Z\xfcrich" in result.stdout


@pytest.mark.parametrize(
    ("flags", "header", "line"), [([], b"", LINE), (["--action", "a", "--reward", "r"], b"a,r\n", b"1,0\n")]
)
def test_info_exits_on_sigint_while_reading_pipe(flags, header, line):
    with subprocess.Popen(
        [*COMMAND, "info", "-", *flags],
        stdin=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        process.stdin.write(header + line * 100_000)  # Exceeds the pipe buffer, so reading has started.
        process.stdin.flush()
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
        assert b"Traceback" not in process.stderr.read()


def write_day(path, seed):
    rng = np.random.default_rng(seed)
    zone, item = rng.integers(3, size=(2, 3000))
    columns = {"timestamp": np.datetime64("2024-03-01") + np.arange(3000), "item_id": item, "zone_id": zone}
    columns |= {"session": [f"s{n}" for n in range(3000)], "age": np.where(zone, rng.normal(size=3000), np.nan)}
    pd.DataFrame(columns | {"clicked": rng.random(3000) < np.where(zone == item, 0.6, 0.1)}).to_csv(path)


def test_info_infers_column_roles_and_command(cli, tmp_path):
    write_day(path := tmp_path / "my log.csv", 0)
    result = cli("clicks", "info", path, "--json").json
    assert [column["kind"] for column in result["columns"]] == ["date", "number", "number", "text", "number", "number"]
    assert [column["role"] for column in result["columns"]] == ["time", "action", "category", None, "context", "reward"]
    assert result["command"] in cli("clicks", "info", path).out
    assert cli(*shlex.split(result["command"])[1:], "--json").json["nctr"] > 1.8


def test_fit_stores_flags_and_rejects_duplicate_logs(cli, tmp_path):
    first, second, model = tmp_path / "1.csv", tmp_path / "2.csv", tmp_path / "model.npz"
    write_day(first, 0), write_day(second, 1)
    flags = ["--action", "item_id", "--reward", "clicked", "--context", "zone_id,age", "--categories", "zone_id"]
    cli("clicks", "fit", first, *flags, "-o", model)
    evaluate_command = ["clicks", "evaluate", second, "--model", model, "--json"]
    assert cli(*evaluate_command).json == cli(*evaluate_command, *flags).json == cli(*evaluate_command, *flags[:6]).json
    assert cli("clicks", "fit", second, "--update", model, "-o", model, "--json").json["events"] == 6000
    (compressed := tmp_path / "packed").write_bytes(gzip.compress(second.read_bytes()))
    cli("clicks", "convert", first, *flags, "-o", converted := tmp_path / "converted")
    for duplicate in (first, compressed, converted):
        result = cli("clicks", "fit", duplicate, "--update", model, "-o", model)
        assert result.status == 2 and "already holds the events" in result.err
    assert load(model).exposure.sum() == 6000


def test_fit_update_rejects_duplicate_webscope_log(cli, tmp_path):
    SyntheticClicks(300, seed=0).write(day := tmp_path / "day.gz")
    cli("clicks", "fit", day, "-o", model := tmp_path / "model.npz")
    assert "already holds" in cli("clicks", "fit", day, "--update", model, "-o", model).err


def test_fit_update_loads_model_after_acquiring_lock(cli, tmp_path):
    for day in range(3):
        SyntheticClicks(100, features=4, days=3, seed=0).write(tmp_path / f"{day}.txt", day)
    cli("clicks", "fit", tmp_path / "0.txt", "-o", model := tmp_path / "model.npz")
    update = threading.Thread(target=cli, args=["clicks", "fit", tmp_path / "2.txt", "--update", model, "-o", model])
    with lock_file(model, lambda: None):
        update.start()
        update.join(timeout=0.5)
        assert update.is_alive()
        load(model).partial_fit(read_clicks(tmp_path / "1.txt")).save(model)
    update.join()
    assert load(model).exposure.sum() == 300


def test_file_named_twice_is_rejected(cli, tmp_path):
    (tmp_path / "day").write_bytes(LINE)
    assert "more than once" in cli("clicks", "info", tmp_path, tmp_path / "day").err


def test_commands_escape_terminal_controls(cli, tmp_path):
    rows = "".join(f"{index % 3},{index % 2},{index % 7},\x9b{index % 2}\n" for index in range(60))
    (path := tmp_path / "log\x1b[2J.csv").write_text(f"item,click,age\x1b[31m,city\n{rows}x,?,1,1\n")
    flags = ["--action", "item", "--reward", "click", "--context", "*", "--on-error", "skip"]
    for result in cli("clicks", "info", path), cli("clicks", "fit", path, *flags, "-o", tmp_path / "model"):
        assert result.status == 0 and r"\x1b[" in result.out + result.err
        assert {"\x1b", "\x9b"}.isdisjoint(result.out + result.err)


def test_recommend_renames_kept_column_that_output_has(cli, tmp_path):
    (path := tmp_path / "log.csv").write_text("Action,input_action,r,x\n" + "a,7,1,1\nb,8,0,2\n" * 20)
    cli("clicks", "fit", path, "--action", "action", "--reward", "r", "--context", "x", "-o", model := tmp_path / "m")
    cli(
        "clicks",
        "recommend",
        model,
        path,
        "--keep",
        "Action",
        "--keep",
        "input_action",
        "-o",
        output := tmp_path / "out.csv",
    )
    assert list(pd.read_csv(output)) == ["input_input_Action", "input_action", "action", "expected_reward"]
