"""Agreement of replay with online runs, and interval coverage: `python -m tests.bandits.agreement`."""

from dataclasses import replace

import numpy as np

from fastabs import UCB, EpsilonGreedy, LinUCB, SyntheticClicks, Thompson, replay
from fastabs.off_policy.blocks import Block

POLICIES = {
    "LinUCB(0.2, 1)": lambda seed: LinUCB(0.2, 1.0),
    "LinUCB()": lambda seed: LinUCB(),
    "UCB()": lambda seed: UCB(),
    "Thompson()": lambda seed: Thompson(seed=seed),
    "EpsilonGreedy()": lambda seed: EpsilonGreedy(seed=seed),
}


class SimulatedDay:
    """A synthetic day's users and pools, for sampling new logs or running online."""

    def __init__(self, events, **options):
        world = SyntheticClicks(events, features=8, seed=0, **options)
        self.log, self.rng = world.log(), np.random.default_rng(1)
        self.true_values = world.click_probabilities(self.log)
        pool_mask = self.log.pools.get_mask(self.log.pool_index, len(self.log.action_ids))
        self.uniform = (self.true_values * pool_mask).sum(axis=1) / self.log.pool_sizes

    def sample_log(self):
        log = self.log
        logged_actions = log.pools.actions[log.pools.starts[log.pool_index] + self.rng.integers(log.pool_sizes)]
        clicks = self.rng.random(len(log)) < self.true_values[np.arange(len(log)), logged_actions]
        return replace(log, action_index=logged_actions, stored_rewards=1.0 * clicks)

    def run_online(self, bandit):
        """Return the true nCTR of serving as many users as replay would match."""
        log, total_reward = self.log, 0.0
        events, contexts = np.flatnonzero(self.rng.random(len(log)) * log.pool_sizes < 1), log.contexts()
        for event in events:
            action = bandit.choose(contexts[event], log.pool(event))
            click_probability = self.true_values[event, log.action_ids.searchsorted(action)]
            bandit.update(contexts[event], action, self.rng.random() < click_probability)
            total_reward += click_probability
        return total_reward / self.uniform[events].sum()

    def compute_replay_true_nctr(self, bandit, log):
        """Return the true nCTR of a replay's choices, recomputed every 200 events."""
        policy, total_reward = bandit._as_policy(), 0.0
        for start in range(0, len(log), 200):
            block = Block(log[start : start + 200], start)
            total_reward += self.true_values[np.arange(start, start + len(block.events)), policy.decide(block)].sum()
            policy._learner.decision_count = start  # Reuse the same random draws.
            policy.replay_block(block, None)
        return total_reward / self.uniform.sum()


def main(repeats=200, online_run_count=40):
    day = SimulatedDay(40_000, articles=12, pool_size=8, click_rate=0.05)
    print("policy, online, replay, coverage of: its own run by one run, the mean by one run, the mean by five")
    for name, make_bandit in POLICIES.items():
        online_nctrs = [day.run_online(make_bandit(seed)) for seed in range(online_run_count)]
        single_reports = []
        true_nctrs = []
        averaged_reports = []
        for seed in range(repeats):
            log, bandit = day.sample_log(), make_bandit(seed)
            single_reports.append(replay(bandit, log, seed=seed).report)
            true_nctrs.append(day.compute_replay_true_nctr(bandit, log))
            averaged_reports.append(replay(bandit, log, seeds=5, seed=seed, workers=1).report)
        values = [report.nctr for report in single_reports]
        mean = np.mean([report.nctr for report in averaged_reports])
        covered = (
            np.mean((low <= true_values) & (true_values <= high))
            for reports, true_values in (
                (single_reports, np.array(true_nctrs)),
                (single_reports, mean),
                (averaged_reports, mean),
            )
            for low, high in [np.transpose([report.nctr_interval for report in reports])]
        )
        means = (
            f"{np.mean(runs):.2f} ± {1.96 * np.std(runs) / np.sqrt(len(runs)):.2f}" for runs in (online_nctrs, values)
        )
        print(name, *means, *(f"{fraction:.1%}" for fraction in covered), sep=" | ", flush=True)


if __name__ == "__main__":
    main()
