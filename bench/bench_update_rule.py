"""A user's update rule beside the built-in rule that does the same work."""

import pytest

from examples.update_rule import tree_backup
from fastabs import ExpectedSarsa
from fastabs.envs import MountainCar


@pytest.mark.parametrize("basis", [{"order": 3}, {"order": 7}, {"order": 15}, {"basis": "tiles"}], ids=str)
def test_update_rule(compare_with_peer, basis):
    env = MountainCar()
    custom, builtin = (
        ExpectedSarsa.for_env(env, alpha=0.001, epsilon=0.05, update_rule=rule, seed=0, **basis)
        for rule in (tree_backup, None)
    )
    compare_with_peer(
        f"Tree Backup(λ) as a user's rule, {basis}",
        ours=lambda: custom.learn(env, steps=200_000),
        peer=lambda: builtin.learn(env, steps=200_000),
        peer_name="The built-in Expected Sarsa(λ)",
        goal=1 / 1.3,
        check_equal=None,
    )
