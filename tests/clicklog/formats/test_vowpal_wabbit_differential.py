"""Seeded random examples, read by `read_clicks` and parsed by Vowpal Wabbit.

Vowpal Wabbit reports only hashes, so it also hashes each feature name that `read_clicks` returns.
"""

import io
import json
import random
from collections import Counter
from functools import cache

import pytest

from fastabs import read_clicks
from tests.clicklog.formats.test_vowpal_wabbit import get_named_rows

vowpalwabbit = pytest.importorskip("vowpalwabbit")
pytestmark = pytest.mark.filterwarnings("ignore::fastabs.SkippedLinesWarning")
SEEDS = range(4)
NAMESPACES = ["", "u", "U", "user", "ü", "n7"]
NAMES = ["a", "A", "age", "é", "x,y", "p;q", "k'", "7"]
STRINGS = ["red", "Red", "#f00", "/home", "$5", "(3)", "-x", "b:c", "ü"]
NUMBERS = ["1", "0", "2", "-0.5", "+3", ".25", "5.", "1e2", "5.0E-2"]


def generate_features(rng):
    text = ""
    for namespace in rng.sample(NAMESPACES, rng.randrange(4)):
        words = [
            name + rng.choice(["", f":{rng.choice(NUMBERS)}", f":{rng.choice(STRINGS)}"])
            for name in rng.choices(NAMES, k=rng.randrange(4))
        ]
        scale = rng.choice(["", "", ":2", ":-0.5"]) if namespace else ""
        text += f"|{namespace}{scale}" + "".join(rng.choice([" ", "  ", "\t"]) + word for word in words) + " "
    return text or "|"


def generate_head(rng, words, event):
    """Surround a label with ignored text and a tag. Sometimes the label itself touches the bar, or a tab."""
    prefix = rng.choice(["", "", " ", "9:9:0.9\t", "note 1\t"])
    endings = [" ", "  ", f" 'e{event} ", f" 'e{event}", f" e{event}"] * 4 + ["", *["\t"] * ("\t" not in prefix)]
    return prefix + " ".join(words) + rng.choice(endings)


def generate_cost(rng):
    return f":{rng.choice(NUMBERS)}:{rng.choice(['0.5', '.25', '1', '1.0', '5.0E-4', '1e-1'])}"


def make_workspace(options):
    return vowpalwabbit.Workspace(f"{options} --noconstant --bit_precision 18", quiet=True)


def get_hashed_features(*examples):
    totals = Counter()
    for example in examples:
        for namespace in (chr(example.namespace(index)) for index in range(example.num_namespaces())):
            key = vowpalwabbit.pyvw.NamespaceId(example, namespace)
            for index in range(example.num_features_in(key)):
                totals[example.feature(key, index)] += example.feature_weight(key, index)
    return {key: value for key, value in totals.items() if abs(value) > 1e-5}


def assert_same_features(row, examples, hash_name):
    expected = get_hashed_features(*examples)
    assert {hash_name(name): value for name, value in row.items() if abs(value) > 1e-5} == pytest.approx(expected)


def make_hash_function(options, prefix=""):
    """Return a function from a feature name to its hash."""
    workspace = make_workspace(options)

    @cache
    def hash_name(name):
        namespace, _, feature = name.rpartition("^")
        parsed = workspace.parse(f"{prefix}|{namespace} {feature.replace('=', ':')}")
        (index,) = get_hashed_features(parsed[0] if isinstance(parsed, list) else parsed)
        return index

    return hash_name


def get_observed_cost(example, label_type=vowpalwabbit.LabelType.CONTEXTUAL_BANDIT):
    label = example.get_label(label_type)
    costs = label.costs
    return next((cost for cost in costs if cost.probability > 0), None), [cost.action for cost in costs]


def assert_same_label(log, event, label):
    assert [-log.rewards[event], log.propensities[event]] == pytest.approx([label.cost, label.probability])


@pytest.mark.parametrize("seed", SEEDS)
def test_cb_lines_match(seed):
    rng, lines = random.Random(seed), ["1:0:1 | a"]
    for event in range(300):
        actions = rng.sample(range(1, 6), rng.choice([0, 1, 1, 1, 2, 4]))
        words = [f"{action}{rng.choice(['', ':3', generate_cost(rng)])}" for action in actions[1:]]
        words += [f"{action}{generate_cost(rng)}" for action in actions[:1]]
        head = generate_head(rng, words, event)
        if ":3 " not in head or head.rstrip() != head or "e" in head.split()[-1][:2]:  # A cost needs a probability.
            lines.append(head + generate_features(rng))
    log, workspace = read_clicks(io.StringIO("\n".join(lines))), make_workspace("--cb 5")
    examples = [example for example in map(workspace.parse, lines) if get_observed_cost(example)[0]]
    hash_name = make_hash_function("--cb 5")
    assert len(log) + log.skipped == len(lines) and len(log) > 150
    for event, (example, row) in enumerate(zip(examples, get_named_rows(log.context_matrix), strict=True)):
        label, actions = get_observed_cost(example)
        assert log.actions[event] == label.action
        assert log.pool(event).tolist() == (sorted(actions) if len(actions) > 1 else [1, 2, 3, 4, 5])
        assert_same_label(log, event, label)
        assert_same_features(row, [example], hash_name)


def assert_adf_log_matches(log, parsed_examples, hash_name):
    labelled = [lines for lines in parsed_examples if any(get_observed_cost(line)[0] for line in lines)]
    action_rows = dict(zip(log.action_ids.tolist(), get_named_rows(log.action_features), strict=True))
    assert len(log) + log.skipped == len(parsed_examples) and len(log) > 50
    for event, ((shared, *lines), row) in enumerate(zip(labelled, get_named_rows(log.context_matrix), strict=True)):
        (chosen,) = [line for line in lines if get_observed_cost(line)[0]]
        assert_same_label(log, event, get_observed_cost(chosen)[0])
        assert_same_features(row, [shared], hash_name)
        assert_same_features(action_rows[log.actions[event]], [chosen], hash_name)
        pool_hashes = [sorted(map(hash_name, action_rows[action])) for action in log.pool(event)]
        assert sorted(pool_hashes) == sorted(sorted(get_hashed_features(line)) for line in lines)


@pytest.mark.parametrize("seed", SEEDS)
def test_adf_examples_match(seed):
    rng, texts = random.Random(seed), []
    actions = [[f"item{index}", f"c:{rng.choice(STRINGS)}", f"size:{index + 1}"] for index in range(6)]
    for event in range(100):
        lines = ["|a " + " ".join(rng.sample(words, 3)) for words in rng.sample(actions, rng.randint(1, 4))]
        index = rng.randrange(len(lines))
        lines[index] = generate_head(rng, [f"{index}{generate_cost(rng)}"], event) + lines[index]
        texts.append("\n".join([f"shared {generate_features(rng)}", *lines]))
    log, workspace = read_clicks(io.StringIO("\n\n".join(texts))), make_workspace("--cb_adf")
    assert len(log.action_ids) == len(actions)
    assert_adf_log_matches(log, [*map(workspace.parse, texts)], make_hash_function("--cb_adf"))


def generate_object(rng, depth=0):
    values = [1, 0, -2.5, 1e-3, True, False, None, "x y", "p|q", *STRINGS]
    fields = {name: rng.choice(values) for name in rng.sample([*NAMES, "_note"], rng.randrange(4))}
    # The JSON parser of Vowpal Wabbit 9.11 crashes on a namespace that is not ASCII.
    for namespace in rng.sample(["u", "U", "user", "n7"], rng.randrange(3 - depth)):
        fields[namespace] = rng.choice([generate_object(rng, depth + 1), [generate_object(rng, depth + 1)]])
    return fields


def count_features(pairs):
    """Sum values by name. The audit output joins a name and its string value with "^"."""
    totals = Counter()
    for name, value in pairs:
        totals[name.replace("=", "^").strip(" ^")] += float(value)
    return sorted((name, round(value, 4)) for name, value in totals.items() if round(value, 4))


@pytest.mark.parametrize("seed", SEEDS)
def test_dsjson_examples_match(seed, tmp_path, capfd):
    """The audit output has the features, and the loss depends on the labels."""
    rng, lines = random.Random(seed), []
    actions = [{"item": {"id": f"i{index}"}, **generate_object(rng)} for index in range(6)]
    for _ in range(100):
        pool = [dict(rng.sample([*action.items()], len(action))) for action in rng.sample(actions, rng.randint(1, 4))]
        index, context = rng.randrange(len(pool)), generate_object(rng) | {"_multi": pool}
        record = {"_label_cost": rng.choice([0, -1, 2.5]), "_label_probability": rng.choice([0.2, 1])}
        record |= {"_label_Action": index + 1, "_labelIndex": index, "a": [*range(1, len(pool) + 1)], "c": context}
        record |= rng.choice([{}, {}, {"pdrop": 0.75}, {"pdrop": 1}, {"_skipLearn": True}, {"_skipLearn": False}])
        lines.append(json.dumps(record))
    (path := tmp_path / "log.json").write_text("\n".join(lines) + "\n")
    log, workspace = (
        read_clicks(path),
        make_workspace(f"--cb_adf --dsjson --chain_hash --testonly --audit --data {path}"),
    )
    total_loss = workspace.get_sum_loss()
    audit_lines = [line for line in capfd.readouterr().out.split("\n") if "item^id" in line]
    expected = (count_features(word.rsplit(":", 3)[::2] for word in line.split("\t") if word) for line in audit_lines)
    action_rows = dict(zip(log.action_ids.tolist(), get_named_rows(log.action_features), strict=True))
    loss = 0
    for event, row in enumerate(get_named_rows(log.context_matrix)):
        features = {action: count_features([*row.items(), *action_rows[action].items()]) for action in log.pool(event)}
        expected_features = [next(expected) for _ in features]
        assert sorted(features.values()) == sorted(expected_features)
        if features[log.actions[event]] == expected_features[0]:  # Without training, the first action is predicted.
            loss -= log.rewards[event] / log.propensities[event]
    assert next(expected, None) is None and len(log) > 50
    assert loss == pytest.approx(total_loss)
    parser = make_workspace("--cb_adf --dsjson")
    lines = [line for line in lines if not line.endswith(('"pdrop": 1}', '"_skipLearn": true}'))]
    assert log.weights.tolist() == [parser.parse(line)[0].get_simplelabel_weight() for line in lines]


@pytest.mark.parametrize("seed", SEEDS)
def test_ccb_slots_match(seed):
    rng, texts = random.Random(seed), []
    for _ in range(40):
        lines = [f"ccb shared {generate_features(rng)}", *(f"ccb action |a n{index}" for index in range(5))]
        for chosen in rng.sample(range(5), rng.randint(1, 3)):
            included = rng.choice(["", ",".join(map(str, {chosen, *rng.sample(range(5), 2)}))])
            lines.append(f"ccb slot {chosen}{generate_cost(rng)} {included} {generate_features(rng)}")
        texts.append("\n".join(lines))
    log, workspace = read_clicks(io.StringIO("\n\n".join(texts))), make_workspace("--ccb_explore_adf")
    hash_name = make_hash_function("--ccb_explore_adf", "ccb shared ")
    slots = [(lines[0], *entry) for lines in map(workspace.parse, texts) for entry in enumerate(lines[6:])]
    for event, ((shared, position, slot), row) in enumerate(
        zip(slots, get_named_rows(log.context_matrix), strict=True)
    ):
        label = slot.get_label(vowpalwabbit.LabelType.CONDITIONAL_CONTEXTUAL_BANDIT)
        chosen, earlier = label.outcome.action_probs[0], log.actions[event - position : event].tolist()
        assert (log.actions[event], log.positions[event]) == (f"a n{chosen.action}", position)
        assert [-log.rewards[event], log.propensities[event]] == pytest.approx([label.outcome.cost, chosen.score])
        included = {f"a n{index}" for index in label.explicit_included_actions or range(5)}
        assert set(log.pool(event)) == included - set(earlier)
        assert_same_features(row, [shared, slot], hash_name)
