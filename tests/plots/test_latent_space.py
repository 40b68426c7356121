import numpy as np
from matplotlib.colors import to_rgba_array

from fastabs import LGA, SyntheticClicks, plots


def test_plot_latent_space_colors_goals_by_action():
    log = SyntheticClicks(20_000, articles=6, features=12, seed=0).log()
    model, contexts = LGA(3).fit(log), log[:500].contexts()
    goals, outcomes = plots.plot_latent_space(model, contexts).axes[0].collections
    action_indices = np.searchsorted(model.action_ids, model.choose(contexts))
    assert len(set(action_indices)) > 1
    colors = to_rgba_array(outcomes.get_facecolor())
    np.testing.assert_array_equal(goals.get_facecolor()[:, :3], colors[action_indices, :3])


def test_plot_latent_space_labels_do_not_overlap():
    log = SyntheticClicks(20_000, features=12, seed=0).log()
    figure = plots.plot_latent_space(LGA(2).fit(log), log)
    figure.draw_without_rendering()
    boxes = [label.get_window_extent() for label in figure.axes[0].texts]
    assert len(boxes) > 5 and all(box.count_overlaps(boxes) == 1 for box in boxes)
