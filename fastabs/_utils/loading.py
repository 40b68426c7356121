"""`load`, which dispatches on the class name in a saved file."""

import pkgutil
from typing import Any

from fastabs._utils.atomic_files import FilePath
from fastabs._utils.errors import InputError
from fastabs._utils.serialization import read_archive

# Each is the public name of a class with a `from_saved`, and is imported only when a file holds one.
SAVED_CLASSES = (
    "LGA", "LinUCB", "UCB", "Thompson", "EpsilonGreedy",
    "SarsaLambda", "ExpectedSarsa", "QLambda", "FittedQIteration", "ARS", "NaturalPolicyGradient", "PolicySearchRace",
)  # fmt: skip


def load(path: FilePath, **missing: Any) -> Any:
    """Open a file that a model's or an agent's `save` wrote, in this version or any earlier one.

    Parameters
    ----------
    path : str or path
        The file. It holds no pickle, so opening it runs none of its author's code.
    **missing
        The functions that a file cannot hold. An agent whose abstraction is a Python function needs
        `project=` again, and one on a `CustomBasis` needs `features=`. One with its own update
        needs `update_rule=`.

    Returns
    -------
    object
        The model or agent, as it was when it was saved.

    Examples
    --------
    >>> from fastabs import LGA, SyntheticClicks, load
    >>> LGA(2).fit(SyntheticClicks(2000, features=8, seed=0).log()).save("model.npz")
    >>> load("model.npz").n_components
    2
    """
    archive = read_archive(path)
    if archive.kind not in SAVED_CLASSES:
        raise InputError(f"{path} contains an object of class {archive.kind!r}, which this version does not support")
    try:
        return pkgutil.resolve_name(f"fastabs:{archive.kind}").from_saved(archive, **missing)
    except (KeyError, IndexError, TypeError, ValueError) as error:
        cause = f"it is damaged: missing key {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{path} cannot be loaded: {cause}") from None
