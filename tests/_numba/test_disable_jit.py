"""With NUMBA_DISABLE_JIT=1 the agents run as plain Python, and learn the same."""

import os
import subprocess
import sys

import numpy as np

PROGRAM = """
import numpy as np
from fastabs import FourierBasis, Option, OptionAgent, RadialBasis, SarsaLambda, TileCoding
from fastabs.envs import CartPole

env = CartPole()
box = {"low": [-3, -4, -0.3, -4], "high": [3, 4, 0.3, 4], "out_of_bounds": "clip"}
for basis in (FourierBasis(order=2, coupling=2, **box), TileCoding(**box), RadialBasis(centers=2, **box)):
    agent = SarsaLambda(basis, 2, seed=0)
    agent.weights = np.random.default_rng(0).normal(size=agent.weights.shape)
    OptionAgent(basis, [Option("own", agent, max_steps=3), Option("push", 0)], seed=0).learn(env, steps=30)
    print(agent.learn(env, steps=30).steps[0], agent.act([0, 0, 0, 0]), *agent.q_values([0, 0, 0, 0]))
"""


def test_results_match_compiled_kernels(capsys):
    command, plain = [sys.executable, "-W", "error", "-c", PROGRAM], os.environ | {"NUMBA_DISABLE_JIT": "1"}
    interpreted = subprocess.run(command, env=plain, stdout=subprocess.PIPE, text=True, check=True).stdout
    exec(PROGRAM, {})
    np.testing.assert_allclose(*(np.array(text.split(), float) for text in (interpreted, capsys.readouterr().out)))
