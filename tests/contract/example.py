from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Example:
    """`make()` builds a new, seeded object, and `use(object)` returns all of its observable behaviour.

    `changes` maps each settable attribute that is not a number, a bool or an array to another valid value.
    """

    make: Callable
    use: Callable
    changes: dict = field(default_factory=dict)
