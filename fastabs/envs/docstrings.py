"""The docstrings of the built-in environments' kernels, which differ only in the environment."""

from collections.abc import Callable
from typing import Any

_STATE = """state : ndarray
        The full state from `{env}().copy_full_state()`, modified in place. It begins with the observation."""
_RANDOM = """random : ndarray
        The generator's state, one uint64."""
_EXAMPLE = """Examples
    --------
    >>> import numpy as np
    >>> from fastabs.envs import {env}
    >>> from fastabs.kernels import reset_{name}, step_{name}
    >>> env, random = {env}(), np.array([7], np.uint64)
    >>> state = env.copy_full_state()
    >>> reset_{name}(state, random)
    >>> observation, info = env.reset(seed=7)
    >>> step_{name}(state, {action}, random) == env.step({action})[1:3]
    True
    """
_TEMPLATES = {
    "reset": f"""Start an episode of `{{env}}`.

    Parameters
    ----------
    {_STATE}
    {_RANDOM}

    {_EXAMPLE}""",
    "step": f"""Take one step of `{{env}}`. The caller applies the step limit.

    Parameters
    ----------
    {_STATE}
    action : {{action_type}}
        An action of the environment. It is not validated.
    {_RANDOM}

    Returns
    -------
    tuple
        The reward, and whether the episode has terminated.

    {_EXAMPLE}""",
}


def document_kernel[Function: Callable[..., Any]](env: str, *, is_box: bool = False) -> Callable[[Function], Function]:
    """Make a decorator that documents the function `reset_NAME` or `step_NAME` of the class `env`."""

    def set_docstring(function: Function) -> Function:
        verb, _, name = function.__name__.partition("_")
        action, action_type = ("np.array([0.5])", "ndarray of float64") if is_box else ("1", "int")
        function.__doc__ = _TEMPLATES[verb].format(env=env, name=name, action=action, action_type=action_type)
        return function

    return set_docstring
