import gymnasium as gym
import numpy as np
import pytest
from PIL import Image
from scipy import stats

from fastabs import ARS, FourierBasis, HashedTable, InputError, SarsaLambda, plots


def test_learning_curves_draw_mean_and_count_diverged_runs():
    returns = {0: [1, 2], 1: [3, 6], 2: [5, 4], 3: [99, np.nan]}
    rows = [
        {"alpha": 0.1, "seed": seed, "episode": episode, "return": value, "diverged": seed == 3}
        for seed, run in returns.items()
        for episode, value in enumerate(run, 1)
    ]
    (axes,) = plots.learning_curves(rows).axes
    assert axes.lines[0].get_ydata().tolist() == [3, 4]
    assert axes.lines[0].get_label() == "alpha=0.1 (1 of 4 diverged)"
    band = axes.collections[0].get_paths()[0].vertices
    first_interval = band[band[:, 0] == 1, 1]
    np.testing.assert_allclose([first_interval.min(), first_interval.max()], stats.t.interval(0.95, 2, 3, 2 / 3**0.5))


def test_learning_curves_use_step_axis_with_step_budget():
    rows = [
        {"env": env, "seed": 0, "episode": n, "steps": steps, "return": steps, "diverged": False}
        | {"total_steps": total, "greedy_return": greedy}
        for env in "ab"
        for n, steps, total, greedy in [(1, 10, 10, np.nan), (2, 10, 20, 5), (3, 20, 40, 7)]
    ]
    first, second = plots.learning_curves(rows).axes
    assert first.lines[0].get_ydata().tolist() == [10] * 20 + [20] * 20 and second.get_title()[0] == "b"
    greedy = plots.learning_curves(rows, value="greedy_return").axes[0]
    assert greedy.lines[0].get_xydata().tolist() == [[20, 5], [40, 7]]


def test_sensitivity_curves_draw_scores_failures_and_default():
    scores = {1.0: [np.nan, 1], 0.01: [2, 4], 0.1: [5, 9], None: [6, 6]}
    rows = [
        {"basis": "$tiles^", "alpha": alpha, "seed": seed, "episode": 1, "return": value, "diverged": False}
        for alpha, values in scores.items()
        for seed, value in enumerate(values)
    ]
    (axes,) = plots.sensitivity_curves(rows, "alpha").axes
    axes.figure.draw_without_rendering()
    assert axes.get_xscale() == "log"
    assert axes.containers[0][0].get_xydata().tolist() == [[0.01, 3], [0.1, 7], [1, 1]]
    crosses, reference_line = (
        next(line for line in axes.lines if style in (line.get_marker(), line.get_ls())) for style in ("x", "--")
    )
    assert (list(crosses.get_xdata()), list(reference_line.get_ydata())) == ([1], [6, 6])
    (axes,) = plots.sensitivity_curves(rows, "basis").axes
    assert [bars[0].get_ydata()[0] for bars in axes.containers] == [1, 3, 7, 6]
    with pytest.raises(InputError, match="setting must be one of 'basis', 'alpha'"):
        plots.sensitivity_curves(rows, "lam")


def test_step_curves_draw_means_and_medians():
    means, medians = plots.step_curves({"agent": [[1, 9], [2, 9], [9, 3]]}).axes
    assert means.lines[0].get_ydata().tolist() == [4, 7]
    assert medians.lines[0].get_ydata().tolist() == [2, 9]


def test_value_and_policy_orients_axes():
    agent = SarsaLambda(FourierBasis([0, 0], [1, 1], 1), 2)
    agent.weights = [[0, 1, 0, 0], [0, 0, 0, 0]]  # Action 0 is better on the left.
    actions = plots.value_and_policy(agent).axes[1].collections[0].get_array()
    assert not actions[:, :70].any() and actions[:, 80:].all()
    with pytest.raises(InputError, match="two variables"):
        plots.value_and_policy(SarsaLambda(FourierBasis(0, 1), 2))


def test_value_and_policy_reads_hashed_table_at_integer_states():
    agent = SarsaLambda(HashedTable([0, 0], [7, 7], size=4096), 2, alpha=1.0)
    agent.update([3.0, 4.0], 1, 1.0, [3.0, 4.0], None, True)
    actions = plots.value_and_policy(agent).axes[1].collections[0].get_array()
    assert actions[86, 64] == 1 and actions.mean() == pytest.approx(1 / 49, rel=0.1)
    with pytest.raises(InputError, match="integer states"):
        plots.value_and_policy(SarsaLambda(HashedTable([0, 0], [1, 1], size=8), 2))


def test_value_and_policy_rejects_agent_without_values():
    with pytest.raises(InputError, match="has no basis"):
        plots.value_and_policy(ARS(2, gym.spaces.Discrete(2)))


def test_save_gif_writes_all_frames(tmp_path):
    plots.save_gif([np.full((4, 4, 3), intensity, np.uint8) for intensity in (0, 100, 200)], tmp_path / "a.gif")
    with Image.open(tmp_path / "a.gif") as animation:
        assert animation.n_frames == 3


def test_save_figure_rejects_unknown_extension(tmp_path):
    with pytest.raises(InputError, match="file extension"):
        plots.save_figure(plots.step_curves({"agent": [[1, 2]]}), tmp_path / "a.docx")
