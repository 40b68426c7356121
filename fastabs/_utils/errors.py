"""The errors that a user's input can cause."""

from typing import Any


class InputError(ValueError):
    """An argument or a file cannot be used. The message names the cause.

    Examples
    --------
    >>> from fastabs import LGA, InputError
    >>> try:
    ...     LGA(method="fast")
    ... except InputError as error:
    ...     print(error)
    method must be one of 'default', 'paper', not 'fast'
    """


class DivergenceError(InputError):
    """Learning diverged under the given settings, which usually means that a step size is too large.

    Attributes
    ----------
    history : History or None
        When an agent's `learn` raises it, the episodes that were finished before that.

    Examples
    --------
    >>> from fastabs import LGA, ClickLog, DivergenceError
    >>> log = ClickLog.from_arrays([[50.0], [-70.0]], ["a", "b"], [1, 0])
    >>> try:
    ...     LGA(method="paper", step=0.01).fit(log)
    ... except DivergenceError as error:
    ...     print(error)
    descent at step=0.01 diverges on these contexts: ... would work
    """

    history: Any = None
