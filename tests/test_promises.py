"""Programs written for a released version keep working, and the files that it saved keep opening.

`tests/data` lists the released names with their parameters, and the released commands with their flags.
Its directories hold files that each release wrote, and the values that the release computed from them.
"""

import inspect
import json
import pkgutil
import shutil
from contextlib import suppress
from functools import cache
from pathlib import Path
from unittest.mock import Mock

import gymnasium as gym
import numpy as np
import pytest
import typer.main

import fastabs
from fastabs.cli.main import app
from fastabs.envs import MountainCar
from tests.contract.test_contract import EXAMPLES

DATA = Path(__file__).parent / "data"
FORMAT_2 = DATA / "format-2"
EXPECTED = json.loads((FORMAT_2 / "expected.json").read_text(encoding="utf-8"))


def read_released(name):
    return (DATA / name).read_text(encoding="utf-8").splitlines()


@cache
def list_instances():
    return [example.make() for example in EXAMPLES.values()]


def resolve_name(name):
    """Resolve a public name. Instance attributes, and those of unexported result classes, need an instance."""
    with suppress(AttributeError, ImportError):
        return pkgutil.resolve_name(name)
    *_, class_name, attribute = name.split(".")
    matches = [each for each in list_instances() if class_name in (base.__name__ for base in type(each).__mro__)]
    assert matches, f"tests/contract has no example of {class_name}"
    return getattr(matches[0], attribute)


def list_saved(prefix):
    return [name for name in EXPECTED if name.startswith(prefix)]


def load_twice(name, directory):
    """Return a released file's object, and that object after a round trip through the current format."""
    loaded = fastabs.load(FORMAT_2 / f"{name}.npz")
    loaded.save(directory / "copy.npz")
    return loaded, fastabs.load(directory / "copy.npz")


def test_every_released_name_takes_its_released_arguments():
    for line in read_released("released-names.txt"):
        name, is_callable, listed = line.removesuffix(")").partition("(")
        value = resolve_name(name)
        if is_callable:
            positional, keywords = (part.replace(",", " ").split() for part in listed.partition("*")[::2])
            signature = inspect.signature(getattr(value, "py_func", value))
            receiver = ["self"] * ("self" in signature.parameters)
            bound = signature.bind(*receiver, *positional, **{word: word for word in keywords})
            assert all(bound.arguments.get(word) == word for word in positional), line


@pytest.mark.parametrize("line", read_released("released-commands.txt"), ids=lambda line: line.split(" -")[0])
def test_every_released_command_takes_its_released_flags(line):
    command, words = typer.main.get_command(app), line.split()
    while not words[0].startswith("-"):
        command = command.commands[words.pop(0)]
    assert set(words) <= {flag for parameter in command.params for flag in [*parameter.opts, *parameter.secondary_opts]}


def test_a_converted_log_of_format_1_opens_whole():
    log = fastabs.read_clicks(DATA / "format-1/log.parquet")
    assert (len(log), log.rewards.sum(), log.timestamps[0]) == (200, 64, 1241160900)
    assert log.actions[:3].tolist() == [109004, 109003, 109002]
    assert log.pool(0).tolist() == [109001, 109002, 109003, 109004]
    assert log.contexts()[0].tolist() == [1, 0.156103, 0.001651, 0.025028, 0.390634, 0.426584]
    assert log.action_features.to_dense()[1].tolist() == [1, 0.673155, 0.20163, 0.032165, 0.026408, 0.066642, 0]


def test_a_model_of_format_1_predicts_the_same_and_takes_more_events():
    log, model = fastabs.read_clicks(DATA / "format-1/log.parquet"), fastabs.load(DATA / "format-1/model.npz")
    assert model.action_ids.tolist() == [109001, 109002, 109003, 109004]
    np.testing.assert_allclose(model.predict(log[:1]), [[0.39950161, 0.42649897, 0.3222431, 0.27996495]])
    assert model.partial_fit(log).exposure.sum() == 400


def test_an_agent_of_format_1_keeps_its_settings_and_weights():
    agent = fastabs.load(DATA / "format-1/agent.npz")
    assert (agent.alpha, agent.gamma, agent.lam, agent.epsilon) == (0.01, 0.99, 0.8, 0.25)
    with np.load(DATA / "format-1/agent.npz") as arrays:
        np.testing.assert_array_equal(agent.weights, arrays["weights"])


@pytest.mark.parametrize("name", list_saved("model-"))
def test_a_model_of_format_2_predicts_the_same_and_takes_more_events(name, tmp_path):
    expected = EXPECTED[name]
    for model in load_twice(name, tmp_path):
        contexts = np.array(expected["contexts"])
        contexts = np.pad(contexts, [(0, 0), (0, len(model.feature_names) - contexts.shape[1])])
        np.testing.assert_allclose(model.predict(contexts), expected["predictions"], atol=1e-6)
        np.testing.assert_allclose(model.goals(contexts), expected["goals"], atol=1e-6)
        assert model.exposure.tolist() == expected["exposure"]
        if model.method == "default":
            model.partial_fit(fastabs.ClickLog.from_arrays(contexts[:3], ["a", "b", "c"], [1, 0, 0]))
            assert (model.exposure - 1).tolist() == expected["exposure"]
            np.testing.assert_allclose(model.predict(contexts), expected["predictions"], atol=0.1)


@pytest.mark.parametrize("name", list_saved("bandit-"))
def test_a_bandit_of_format_2_has_the_same_probabilities_and_continues_learning(name, tmp_path):
    expected, pool = EXPECTED[name], ["a", "b", "c"]
    for bandit in load_twice(name, tmp_path):
        contexts = np.array(expected["contexts"])
        probabilities = [bandit.probabilities(context, pool) for context in contexts]
        np.testing.assert_allclose(probabilities, expected["probabilities"], atol=1e-6)
        worst = np.argmin(probabilities[0])
        for action in [0, 1, 2] * 300:
            bandit.update(contexts[0], pool[action], float(action == worst))
        assert np.argmax(bandit.probabilities(contexts[0], pool)) == worst


@pytest.mark.parametrize("name", list_saved("agent-"))
def test_an_agent_of_format_2_keeps_its_values_and_continues_learning(name, tmp_path):
    expected = EXPECTED[name]
    is_table = name == "agent-table"
    env, min_return = (gym.make("FrozenLake-v1", is_slippery=False), 0.5) if is_table else (MountainCar(), -175)
    for agent in load_twice(name, tmp_path):
        np.testing.assert_allclose([agent.q_values(state) for state in expected["states"]], expected["q_values"])
        assert {setting: getattr(agent, setting) for setting in expected["settings"]} == expected["settings"]
        assert agent.learn(env, 30).returns.mean() > min_return
        assert not np.allclose([agent.q_values(state) for state in expected["states"]], expected["q_values"], 0, 0)


def test_a_converted_log_of_format_2_opens_whole():
    log = fastabs.read_clicks(FORMAT_2 / "log.parquet")
    assert log.actions.tolist() == ["x", "y", "x", "z"]
    assert log.rewards.tolist() == [1, 0, 0.5, 2]
    assert log.propensities.tolist() == [0.5, 0.25, 0.5, 0.25]
    assert log.timestamps.tolist() == [1.5, 2.5, 3.5, 4.5]
    assert ["".join(log.pool(event)) for event in range(4)] == ["xy", "xyz", "xz", "yz"]
    assert list(log.feature_names) == ["age", "age is missing", "city=Lima", "city=Oslo", "city=Rome"]
    contexts = [[20, 0, 0, 1, 0], [110 / 3, 1, 0, 0, 1], [40, 0, 0, 1, 0], [50, 0, 1, 0, 0]]
    np.testing.assert_allclose(log.contexts(), contexts)


def test_a_suite_checkpoint_of_format_2_is_resumed_without_training(tmp_path):
    checkpoint = shutil.copy(FORMAT_2 / "suite.db", tmp_path)
    executor = Mock(**{"submit.side_effect": AssertionError("a checkpointed run was submitted")})
    grid = {"order": [2, 3], "alpha": [0.005]}
    rows = fastabs.run_suite(MountainCar(), grid, seeds=2, episodes=5, resume=checkpoint, executor=executor)
    assert [[row["order"], row["seed"], row["episode"], row["return"]] for row in rows] == EXPECTED["suite"]
