import io
import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pyarrow import feather

from fastabs import InputError, discover_abstraction, rollouts
from fastabs.envs import CartPole
from fastabs.rl.core.step_tables import ColumnRoles
from fastabs.rl.core.trajectory_sources import load_trajectories

TRAJECTORIES = rollouts(CartPole(max_episode_steps=30), 30, seed=0)
NAMES = ["x", "v", "angle", "spin"]


def make_frame(final_format=None):
    parts = []
    for episode_id, episode in enumerate(TRAJECTORIES):
        is_last = np.arange(len(episode)) == len(episode) - 1
        part = pd.DataFrame(episode.states, columns=NAMES).assign(action=episode.actions, reward=episode.rewards)
        part = part.assign(terminated=is_last & episode.terminated, truncated=is_last & (not episode.terminated))
        if final_format == "columns":
            part[[f"next_{name}" for name in NAMES]] = np.vstack([episode.states[1:], episode.final_state])
        if final_format == "row":
            part = pd.concat([part, pd.DataFrame([episode.final_state], columns=NAMES)])
        parts.append(part.assign(episode=episode_id, step=range(len(part))))
    return pd.concat(parts, ignore_index=True)


def make_minari_episodes():
    return [
        {
            "observations": np.vstack([episode.states, episode.final_state]),
            "actions": episode.actions,
            "rewards": episode.rewards,
            "terminations": (np.arange(len(episode)) == len(episode) - 1) & episode.terminated,
        }
        for episode in TRAJECTORIES
    ]


def assert_loads_trajectories(source, has_final, **roles):
    loaded, names = load_trajectories(source, ColumnRoles(**roles))
    for actual, expected in zip(loaded, TRAJECTORIES, strict=True):
        np.testing.assert_array_equal(actual.states, expected.states)
        np.testing.assert_array_equal(actual.actions.ravel(), expected.actions)
        np.testing.assert_array_equal(actual.rewards, expected.rewards)
        np.testing.assert_array_equal(actual.final_state, expected.final_state if has_final else None)
        assert actual.terminated == expected.terminated
    return list(names)


@pytest.mark.parametrize("final_format", [None, "columns", "row"])
@pytest.mark.parametrize(
    "transform",
    [
        lambda table: table,
        lambda table: table.sample(frac=1, random_state=0),
        lambda table: table.drop(columns="episode"),
        lambda table: table.drop(columns=["episode", "step"]),
        lambda table: table.assign(episode="run " + table.episode.astype(str)),
        lambda table: table.rename(columns={"reward": "Rewards", "terminated": "done", "truncated": "timeouts"}),
        lambda table: table.to_dict("list"),
        lambda table: table.to_dict("records"),
        pl.from_pandas,
        pa.Table.from_pandas,
    ],
)
def test_load_trajectories_from_table(transform, final_format):
    assert assert_loads_trajectories(transform(make_frame(final_format)), final_format) == NAMES


def test_load_trajectories_with_named_and_vector_columns():
    table = make_frame().rename(columns={"reward": "payoff"}).assign(note="text")
    assert_loads_trajectories(table, False, state=NAMES, reward="payoff")
    packed = table.assign(obs=list(table[NAMES].to_numpy()))
    assert assert_loads_trajectories(packed, False, reward="payoff") == [f"obs[{i}]" for i in range(4)]


def test_load_trajectories_from_csv_and_parquet(tmp_path):
    make_frame("row").to_csv(tmp_path / "steps.csv.gz")
    make_frame("columns").to_parquet(tmp_path / "steps.parquet")
    assert_loads_trajectories(tmp_path / "steps.csv.gz", True)
    assert_loads_trajectories(str(tmp_path / "steps.parquet"), True)


def test_load_trajectories_from_minari_layout(tmp_path):
    assert_loads_trajectories(make_minari_episodes(), True)
    assert_loads_trajectories((SimpleNamespace(**episode) for episode in make_minari_episodes()), True)
    nested = [
        episode | {"observations": {"pole": episode["observations"][:, 2:], "cart": episode["observations"][:, :2]}}
        for episode in make_minari_episodes()
    ]
    assert assert_loads_trajectories(nested, True)[2] == "observations[pole][0]"
    for episode_id, episode in enumerate(make_minari_episodes()):
        padded = {name: list(np.pad(value, (0, 1)) if value.ndim == 1 else value) for name, value in episode.items()}
        (directory := tmp_path / "data" / str(episode_id)).mkdir(parents=True)
        feather.write_feather(pa.table(padded), directory / "part-0.arrow")
    assert_loads_trajectories(tmp_path, True)


def test_load_trajectories_from_minari_hdf5(tmp_path):
    with pytest.importorskip("h5py").File(tmp_path / "main_data.hdf5", "w") as file:
        for episode_id, episode in enumerate(make_minari_episodes()):
            file.create_group(f"episode_{episode_id}").update(episode)
    assert_loads_trajectories(tmp_path, True)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda table: table[NAMES], "needs a reward or a terminated column"),
        (lambda table: table[:0], "has no rows"),
        (lambda table: table.assign(note="text"), "column 'note'.*select the state columns"),
        (lambda table: table.assign(x=table.x.mask(table.index == 4)), "data row 5: the column 'x' is empty"),
        (lambda table: table.assign(reward=table.reward.mask(table.index == 2)), "row 3: the column 'reward' is empty"),
        (lambda table: table.assign(terminated=2), "must be true or false"),
        (lambda table: table.assign(Rewards=0), "match the reward column"),
        (lambda table: pd.concat([table, table[:1]]), "the same episode and step"),
        (lambda table: table.rename(columns={"v": "x"}), "two columns named 'x'"),
    ],
)
def test_load_trajectories_rejects_invalid_table(transform, message):
    with pytest.raises(InputError, match=message):
        discover_abstraction(transform(make_frame()))


def load_names(table, **roles):
    return load_trajectories(table, ColumnRoles(**roles))[1]


@pytest.mark.parametrize("name", ["t", "T"])
@pytest.mark.parametrize("interval", [1, 0.02])
def test_evenly_spaced_column_t_is_the_step(name, interval):
    table = make_frame().assign(**{name: lambda table: table.step * interval}).drop(columns="step")
    assert assert_loads_trajectories(table.sample(frac=1, random_state=0), False) == NAMES
    assert assert_loads_trajectories(table.drop(columns=["episode"]), False) == NAMES


@pytest.mark.parametrize("name", ["t", "T"])
@pytest.mark.parametrize("dropped", [[], ["step"], ["step", "episode"]])
def test_other_column_t_is_a_state_variable(name, dropped):
    table = make_frame().rename(columns={"v": name}).drop(columns=dropped)
    assert assert_loads_trajectories(table, False) == ["x", name, "angle", "spin"]
    assert name in load_names(table.assign(**{name: table[name].round()}))


def test_step_table_may_have_both_t_and_capital_t():
    assert load_names(make_frame().rename(columns={"v": "T", "step": "t"})) == ("x", "T", "angle", "spin")


@pytest.mark.parametrize("file_format", ["csv", "jsonl", "parquet"])
def test_step_table_reads_vector_actions_and_skips_unused_columns(file_format, tmp_path):
    table = pd.DataFrame({"obs": [[1.0, 2.5]] * 3, "action": [[0.5, -1.0], [0.25, 1.0], [0.0, 2.0]], "reward": 1})
    table = table.assign(episode=[str(2**63 + 1), str(2**63 + 1), str(2**63 + 2)], note=["1", "2", "three"])
    writers = {"csv": table.to_csv, "parquet": table.to_parquet}
    writers.get(file_format, lambda path: table.to_json(path, orient="records", lines=True))(tmp_path / "steps")
    for roles in (ColumnRoles(), ColumnRoles(state="OBS")):
        trajectories, names = load_trajectories(tmp_path / "steps", roles, format=file_format)
        assert names == ("obs[0]", "obs[1]")
        assert [episode.actions.tolist() for episode in trajectories] == [[[0.5, -1], [0.25, 1]], [[0, 2]]]


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"action": [1.0, 0.0]}, np.array([1, 0])),
        ({"action": ["right", "left"]}, np.array([1, 0])),
        ({"action": pd.Categorical([5, 3])}, np.array([5, 3])),
        ({"action": [0.5, 1.0]}, np.array([[0.5], [1.0]])),
        ({"action_0": [1, 0], "action_1": [2, 3]}, np.array([[1, 2], [0, 3]])),
    ],
)
def test_step_table_actions_have_the_shape_of_rollouts(columns, expected):
    (trajectory,), _ = load_trajectories({"x": [1, 2], "reward": [0, 1]} | columns, ColumnRoles())
    np.testing.assert_array_equal(trajectory.actions, expected, strict=True)


def test_step_table_takes_encoding_and_decimal_mark():
    data = "vélocité;reward;done\n1.234;0,5;no\n".encode("cp1252")
    (trajectory,), names = load_trajectories(io.BytesIO(data), ColumnRoles(), encoding="cp1252", decimal=",")
    assert (names, trajectory.states.tolist(), trajectory.rewards.tolist()) == (("vélocité",), [[1234]], [0.5])


@pytest.mark.parametrize(("space_type", "third_key"), [("Dict", 10), ("Tuple", 2)])
def test_minari_metadata_distinguishes_dict_from_tuple(space_type, third_key, tmp_path):
    observations = [{str(key): key for key in range(11)}] * 2
    (tmp_path / "0").mkdir()
    fields = {"observations": observations, "actions": [[0.0, 1.0]] * 2, "rewards": [0, 0], "terminations": [True] * 2}
    feather.write_feather(pa.table(fields), tmp_path / "0" / "part-0.arrow")
    (tmp_path / "metadata.json").write_text(json.dumps({"observation_space": json.dumps({"type": space_type})}))
    (trajectory,), names = load_trajectories(tmp_path, ColumnRoles())
    assert (names[2], trajectory.states[0, 2]) == (f"observations[{third_key}]", third_key)
    np.testing.assert_array_equal(trajectory.actions, np.array([[0.0, 1.0]]), strict=True)


@pytest.mark.parametrize(
    ("field", "transform", "message"),
    [
        ("observations", lambda rows: rows[:-1], r"observations has length \d+, not"),
        ("actions", lambda rows: rows[:-1], r"actions has length \d+, not"),
        ("observations", lambda rows: [b"\xff\xd8\xff\xe0.."] * len(rows), "observations holds JPEG images"),
        ("observations", lambda rows: np.uint8([[255, 216, 255, 224, 0]] * len(rows)), "observations holds JPEG"),
    ],
)
def test_invalid_minari_episode_is_named(field, transform, message):
    episodes = make_minari_episodes()
    episodes[17][field] = transform(episodes[17][field])
    with pytest.raises(InputError, match=f"index 17: {message}"):
        load_trajectories(episodes, ColumnRoles())


def test_discover_command_reads_step_table(cli, tmp_path):
    make_frame("row").rename(columns={"reward": "payoff"}).to_csv(path := tmp_path / "steps.csv", sep=";", decimal=",")
    result = cli("discover", path, "--reward", "payoff", "--json").json
    assert [result["names"][i] for i in result["variables"]] == ["angle", "spin"]
    output = cli("discover", path, "--reward", "payoff", "--plot", tmp_path / "why.png").out
    assert "the ending depends on angle" in output
    assert (tmp_path / "why.png").read_bytes().startswith(b"\x89PNG")
    invalid_result = cli("discover", path, "--state", "height")
    assert (invalid_result.status, invalid_result.err.count("\n")) == (2, 1)


@pytest.mark.parametrize("first_column", ["episode", ""])
def test_total_row_is_rejected(first_column, tmp_path):
    (path := tmp_path / "steps.csv").write_text(f"{first_column},x,reward\n0,1,0\n0,2,1\n1,1,0\n1,3,1\nTotal,7,2\n")
    with pytest.raises(InputError, match=r"line 6: .*seems to be a total"):
        discover_abstraction(path)


def test_discovery_passes_parse_options_to_the_reader(tmp_path):
    rows = "".join(f"{index // 10};{index % 7},5;{index % 2}\n" for index in range(40))
    (path := tmp_path / "steps.txt").write_text(f"episode;höhe;reward\n{rows}", encoding="cp1252")
    assert discover_abstraction(path, format="csv", encoding="cp1252", decimal=",").names == ("höhe",)
