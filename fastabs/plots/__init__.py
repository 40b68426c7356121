"""Results in, matplotlib figures out."""

from typing import TYPE_CHECKING

from fastabs.base.lazy import lazy_exports

if TYPE_CHECKING:
    from fastabs.plots.animation import save_gif as save_gif
    from fastabs.plots.figures import save_figure as save_figure
    from fastabs.plots.goals import plot_components as plot_components
    from fastabs.plots.goals import plot_latent_space as plot_latent_space
    from fastabs.plots.learning import learning_curves as learning_curves
    from fastabs.plots.learning import step_curves as step_curves
    from fastabs.plots.selection import selection_accuracy as selection_accuracy
    from fastabs.plots.values import value_and_policy as value_and_policy
else:
    __getattr__, __dir__, __all__ = lazy_exports(__name__)
