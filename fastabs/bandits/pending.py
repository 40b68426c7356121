"""Choices whose rewards have not arrived.

A deterministic rule repeats its choice until it is updated. That costs little while an action's pending choices are
few beside its observed ones (Abbasi-Yadkori, Pál and Szepesvári, 2011, on rarely switching). Beyond that, the
upper-bound bandits sample from their posteriors, which is robust to delay (Chapelle and Li, 2011).
"""

from collections.abc import Iterable

MAX_PENDING_RATIO = 1.0  # Of pending to observed events. See bench/bandit_service.py.


class PendingChoices:
    """`counts` has each action's pending choices, unless it has none."""

    def __init__(self) -> None:
        self.counts: dict[str, int] = {}
        self._overdue_names: set[str] = set()

    def add_count(self, name: str, change: int, observed_count: float) -> None:
        """Add `change` to the action's count: 1 for a choice, and −1 for a reward."""
        if (count := self.counts.pop(name, 0) + change) > 0:
            self.counts[name] = count
        # One choice is pending even when its reward follows at once.
        if count > 1 + MAX_PENDING_RATIO * observed_count:
            self._overdue_names.add(name)
        else:
            self._overdue_names.discard(name)

    def has_overdue_action(self, names: Iterable[str]) -> bool:
        return bool(self._overdue_names) and not self._overdue_names.isdisjoint(names)
