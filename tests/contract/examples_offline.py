from fastabs import FittedQIteration, FourierBasis, aggregate_suite, rollouts
from fastabs.envs import MountainCar
from tests.contract.example import Example


def fit_agent():
    env = MountainCar()
    basis = FourierBasis.from_space(env.observation_space, 1)
    return FittedQIteration.for_env(env, seed=0, basis=basis, iterations=2).fit(rollouts(env, steps=30, seed=0))


def make_aggregate():
    rows = [{"order": 1, "seed": seed, "episode": 1, "return": seed, "diverged": False} for seed in range(3)]
    return aggregate_suite(rows, thresholds=[0.5], resamples=10)


EXAMPLES = [Example(fit_agent, lambda agent: agent.q_values([-0.5, 0])), Example(make_aggregate, vars)]
