"""The plot of a value function of two variables and its greedy policy."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from fastabs._utils.errors import InputError
from fastabs.plots.figures import create_figure, escape_label
from fastabs.rl.features.hashed_bases import HashedTable
from fastabs.rl.features.local_bases import TableBasis

_GRID_SIZE = 151


def value_and_policy(
    agent: Any, *, variables: Sequence[str] = ("Variable 0", "Variable 1"), actions: Sequence[str] | None = None
) -> Figure:
    """Plot a value function of two variables within the basis's bounds, and an agent's greedy policy.

    Parameters
    ----------
    agent : agent or ValueFunction
        For an agent, the value is the maximum action value. A selection's fit has no policy to plot.
    variables : two str
        The labels of the axes.
    actions : list of str, optional
        A name for each of `agent.actions`.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> from fastabs import SarsaLambda, plots
    >>> from fastabs.envs import MountainCar
    >>> agent = SarsaLambda.for_env(MountainCar(), seed=0)
    >>> history = agent.learn(MountainCar(), episodes=50)
    >>> figure = plots.value_and_policy(agent, variables=["position", "velocity"])
    """
    basis = getattr(agent, "basis", None)
    if basis is None:
        raise InputError(f"agent must have a value function, as SarsaLambda does, but {agent!r} has no basis")
    if len(basis.low) != 2:
        raise InputError(f"agent.basis must have two variables to be plotted, not {len(basis.low)}")
    grid = np.meshgrid(*np.linspace(basis.low, basis.high, _GRID_SIZE).T)
    points, weights = np.stack(grid, axis=-1), np.atleast_2d(agent.weights).T
    # A hashed table has values only at the exact states that were visited, and cannot list them.
    if isinstance(basis, HashedTable) and (np.any([basis.low % 1, basis.high % 1]) or max(basis.high - basis.low) < 2):
        raise InputError(
            f"a HashedTable is plotted at integer states, but its bounds are low={basis.low} and high={basis.high}; "
            'to plot other states, create the agent with basis="random-tiles"'
        )
    if isinstance(basis, TableBasis | HashedTable):
        points = points.round()
    values = np.stack(
        [weights[basis.active(row)].sum(axis=1) if basis.sparse else basis(row) @ weights for row in points]
    )
    has_policy = hasattr(agent, "actions")
    figure, panels = create_figure(1 + has_policy, size=(11 if has_policy else 5.6, 4.5))
    figure.colorbar(panels[0].contourf(*grid, values.max(axis=-1), levels=20))
    if has_policy:
        names = [f"action {action}" for action in agent.actions] if actions is None else list(actions)
        if len(names) != len(agent.actions):
            raise InputError(f"actions must name each of {list(agent.actions)}, not {names}")
        colors = colormaps["tab10" if len(names) <= 10 else "tab20"](np.arange(len(names)) % 20)
        panels[1].pcolormesh(
            *grid, values.argmax(axis=-1), cmap=ListedColormap(colors), vmin=-0.5, vmax=len(names) - 0.5
        )
        handles = [Patch(color=color, label=escape_label(name)) for color, name in zip(colors, names, strict=True)]
        figure.legend(handles=handles, loc="outside right center", frameon=False)
    for axes, title in zip(panels, ("Value", "Greedy action"), strict=False):
        axes.set(xlabel=escape_label(variables[0]), ylabel=escape_label(variables[1]), title=title)
        axes.grid(False)
        axes.locator_params(nbins=5)
    return figure
