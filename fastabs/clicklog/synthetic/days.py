"""Synthetic days in the shape of the Webscope logs, with known click probabilities.

A user with features c clicks article a with probability σ(b_a + u·c + (Hc)·m_a), where H has `rank` rows.
The article shown is drawn uniformly from the pool.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastabs._utils import progress
from fastabs._utils.atomic_files import FilePath
from fastabs._utils.errors import InputError
from fastabs._utils.readonly import ReadOnlyAttributes, as_readonly
from fastabs._utils.seeds import Seed, draw_run_seeds
from fastabs._utils.validation import Floats, Ints, check_choice, check_integer, check_real
from fastabs.clicklog import limits
from fastabs.clicklog import pools as pooling
from fastabs.clicklog.encoding import Encoder
from fastabs.clicklog.feature_matrix import FeatureMatrix
from fastabs.clicklog.feature_names import Features, make_numbered_features
from fastabs.clicklog.ids import as_ids, find_ids
from fastabs.clicklog.log import ClickLog, concatenate_logs, make_unchecked_log
from fastabs.clicklog.ragged import find_unique_codes
from fastabs.clicklog.synthetic.population import BinaryUsers, MembershipUsers, sample_memberships
from fastabs.io.sizes import get_max_batch_rows

SECONDS_PER_DAY = 86_400


class _FormatDefaults(NamedTuple):
    events: int
    pool_size: int
    features: int
    start: int
    first_id: int
    turnover: float  # New articles on each later day, for each article of the first.


_FORMAT_DEFAULTS = {
    "r6b": _FormatDefaults(1_607_525, 38, 136, 1_317_513_300, 560_001, (652 - 49) / 14 / 49),
    "r6a": _FormatDefaults(4_700_000, 21, 6, 1_241_160_900, 109_001, (271 - 49) / 9 / 49),
}


class _Articles(NamedTuple):
    arrival: Ints  # Seconds from the start of the first day.
    lifetime: Ints  # The article leaves the pool after this many more articles have arrived.
    bias: Floats
    topics: Floats
    latent: Floats


class SyntheticClicks(ReadOnlyAttributes):
    """Consecutive days of synthetic clicks, in the shape of a Webscope log, with known ground truth.

    Arguments that are None take the values of the real data set.

    Parameters
    ----------
    events : int, optional
        The events of each day.
    days : int
        The number of days.
    format : {"r6b", "r6a"}
        R6B has binary features of users. R6A has real ones, and features of articles too.
    articles : int
        The articles of the first day. More arrive on each later day.
    pool_size : int, optional
        The typical number of candidates.
    features : int, optional
        The features of a user, of which the first is constant.
    rank : int
        The latent dimensions of the click probabilities.
    click_rate : float
        The click-through rate of the first day.
    pools : {"steady", "shuffled", "random"}
        Steady pools change occasionally. Shuffled ones are the same, but are written in a new order on
        every line. Random ones are resampled from the day's articles for each event.
    seed : int or numpy.random.Generator, optional
        The same seed gives the same days.

    Examples
    --------
    >>> from fastabs import SyntheticClicks
    >>> world = SyntheticClicks(1000, seed=0)
    >>> log = world.log()
    >>> len(log), world.true_nctr(log, world.best_choices(log)) > 1
    (1000, True)
    """

    def __init__(
        self,
        events: int | None = None,
        *,
        days: int = 1,
        format: str = "r6b",
        articles: int = 49,
        pool_size: int | None = None,
        features: int | None = None,
        rank: int = 5,
        click_rate: float = 0.037,
        pools: str = "steady",
        seed: Seed = None,
    ) -> None:
        defaults = self._defaults = _FORMAT_DEFAULTS[check_choice("format", format, _FORMAT_DEFAULTS)]
        self._format, self._pools = format, check_choice("pools", pools, ("steady", "shuffled", "random"))
        self._events = check_integer("events", defaults.events if events is None else events, 1)
        self._days = check_integer("days", days, 1, 1000)
        articles = check_integer("articles", articles, 1, limits.MAX_POOL_SIZE)
        size = min(defaults.pool_size, articles) if pool_size is None else pool_size
        self._pool_size = check_integer("pool_size", size, 1, articles)
        feature_count = check_integer(
            "features", defaults.features if features is None else features, 2, limits.MAX_FEATURE_INDEX - 1
        )
        self._features = make_numbered_features(feature_count, "sparse")
        self._rank = check_integer("rank", rank, 1, 1000)
        (self._seed,) = draw_run_seeds(seed, 1)

        rng = self._make_rng(0)
        self._users = (BinaryUsers if format == "r6b" else MembershipUsers)(self.features, rng)
        sample = self._users.sample(min(2048, get_max_batch_rows(feature_count)), rng).to_dense()
        # Column 0 is u, the rest H. Each is scaled to a target std, and centred through the constant feature.
        weights = rng.normal(size=(feature_count, 1 + self.rank))
        target_stds = np.append(0.25, 0.45 * _normalize_vector(0.8 ** np.arange(self.rank)))
        weights *= target_stds / np.maximum((sample @ weights).std(axis=0), 0.1)
        weights[0] -= (sample @ weights).mean(axis=0)
        self._weights = weights
        self._topic_weights = rng.normal(size=(feature_count - 1, self.rank))

        article_counts = [articles + round(day * defaults.turnover * articles) for day in range(self.days)]
        batches = [self._sample_articles(day, count) for day, count in enumerate(np.diff([0, *article_counts]))]
        self._articles = _Articles(*map(np.concatenate, zip(*batches, strict=True)))
        self._action_ids = defaults.first_id + np.arange(article_counts[-1])
        arrivals = np.append(self._articles.arrival, self.days * SECONDS_PER_DAY)
        self._departure = arrivals.take(np.arange(article_counts[-1]) + self._articles.lifetime, mode="clip")
        if format == "r6a":  # As in the real data, the first article lacks the standard features.
            self._departure[0] = max(self._departure[0], int(0.85 * SECONDS_PER_DAY))
        self._calibrate_intercept(sample, articles, check_real("click_rate", click_rate, 1e-6, 0.9))

    @property
    def format(self) -> str:
        """The Webscope format: "r6b" or "r6a"."""
        return self._format

    @property
    def pools(self) -> str:
        """How the pools change from one event to the next."""
        return self._pools

    @property
    def events(self) -> int:
        """The number of events in each day."""
        return self._events

    @property
    def days(self) -> int:
        """The number of days."""
        return self._days

    @property
    def pool_size(self) -> int:
        """The typical number of candidates."""
        return self._pool_size

    @property
    def features(self) -> Features:
        """The features of a user."""
        return self._features

    @property
    def rank(self) -> int:
        """The latent dimensions of the click probabilities."""
        return self._rank

    @property
    def action_ids(self) -> Ints:
        """The articles of all the days."""
        return as_readonly(self._action_ids)

    def log(self, day: int = 0) -> ClickLog:
        """Generate a day in memory.

        Parameters
        ----------
        day : int
            The index of the day, from 0.

        Returns
        -------
        ClickLog
            Equal to the result of `read_clicks` on the day's file.
        """
        return concatenate_logs(list(self._generate_chunks(day)))

    def write(self, path: FilePath, day: int = 0) -> None:
        """Write a day as Webscope text.

        Parameters
        ----------
        path : path
            The output file, which is compressed if its name ends in .gz, .bz2, .xz or .zst.
        day : int
            The index of the day, from 0.
        """
        from fastabs.clicklog.formats.webscope.writer import write_webscope

        check_integer("day", day, 0, self.days - 1)
        write_webscope(path, self._generate_chunks(day), self.pools != "steady", self._make_rng(3, day))

    def click_probabilities(self, log: ClickLog) -> Floats:
        """Return the true click probability of each action.

        Parameters
        ----------
        log : ClickLog
            Events of these days.

        Returns
        -------
        ndarray
            A row for each event, and a column for each of `log.action_ids`.
        """
        return np.concatenate([self._compute_probabilities(chunk) for chunk in log])

    def best_choices(self, log: ClickLog) -> Ints:
        """Return the choices of the optimal (oracle) policy.

        Parameters
        ----------
        log : ClickLog
            Events of these days.

        Returns
        -------
        ndarray
            The id with the highest click probability in each event's pool.
        """
        best = [np.where(_get_pool_mask(chunk), self._compute_probabilities(chunk), -1).argmax(axis=1) for chunk in log]
        return log.action_ids[np.concatenate(best)]

    def true_nctr(self, log: ClickLog, choices: ArrayLike) -> float:
        """Return the true normalised click-through rate (nCTR) of `choices`.

        Parameters
        ----------
        log : ClickLog
            Events of these days.
        choices : array_like
            An id from each event's pool.

        Returns
        -------
        float
            The expected clicks of `choices`, divided by those of the uniform random policy.
        """
        choice_indices = find_ids(as_ids("choices", choices), log.action_ids)
        if choice_indices.shape != (len(log),):
            raise InputError(f"choices must have shape ({len(log)},), not {choice_indices.shape}")
        if not (is_in_pool := pooling.contains_action(log.pools, log.pool_index, choice_indices)).all():
            raise InputError(f"choices[{is_in_pool.argmin()}] is not in its event's pool")
        clicks = uniform = 0.0
        for chunk in log:
            probabilities, (chunk_choices, choice_indices) = (
                self._compute_probabilities(chunk),
                np.split(choice_indices, [len(chunk)]),
            )
            clicks += probabilities[np.arange(len(chunk)), chunk_choices].sum()
            uniform += (np.einsum("ij,ij->i", probabilities, _get_pool_mask(chunk)) / chunk.pool_sizes).sum()
        return float(clicks / uniform)

    def _make_rng(self, *stream: int) -> np.random.Generator:
        """Return one random stream per purpose and day, so that a day does not depend on `days`."""
        return np.random.default_rng([self._seed, *stream])

    def _sample_articles(self, day: int, count: int) -> _Articles:
        rng = self._make_rng(1, day)
        arrival = day * SECONDS_PER_DAY + np.sort(
            rng.integers(SECONDS_PER_DAY // 50, SECONDS_PER_DAY - SECONDS_PER_DAY // 50, count)
        )
        if day == 0:
            arrival = rng.permuted(arrival)
            arrival[: self.pool_size] = 0
            arrival.sort()
        jitter = min(2, self.pool_size // 8)
        lifetime = self.pool_size + rng.integers(-jitter, jitter + 1, count)
        topics = sample_memberships(count, len(self.features) - 1, rng)
        latent = rng.normal(size=(count, self.rank))
        if self.format == "r6a":  # The article features explain most of the latent factors.
            latent = 0.4 * latent + 2 * (topics - 1 / topics.shape[1]) @ self._topic_weights
        return _Articles(arrival, lifetime, 0.5 * rng.normal(size=count), topics, latent)

    def _calibrate_intercept(self, sample: Floats, articles: int, click_rate: float) -> None:
        """Shift the intercept so that the first day's click-through rate is `click_rate`."""
        exposure = (np.minimum(self._departure, SECONDS_PER_DAY) - self._articles.arrival)[:articles].clip(1)
        logits = self._compute_logits(sample, np.arange(min(articles, 256)))
        for _ in range(8):
            rate = np.average(_compute_sigmoid(logits).mean(axis=0), weights=exposure[:256])
            shift = np.log(click_rate / (1 - click_rate) * (1 - rate) / rate)
            logits += shift
            self._weights[0, 0] += shift

    def _compute_logits(self, contexts: Floats, articles: np.ndarray) -> Floats:
        user_factors = contexts @ self._weights
        return (
            user_factors[:, :1]
            + self._articles.bias[articles]
            + user_factors[:, 1:] @ self._articles.latent[articles].T
        )

    def _compute_probabilities(self, chunk: ClickLog) -> Floats:
        articles = find_ids(chunk.action_ids, self.action_ids)
        if (articles < 0).any():
            raise InputError(f"the action {chunk.action_ids[articles.argmin()]} is not in SyntheticClicks.action_ids")
        return _compute_sigmoid(self._compute_logits(Encoder(self.features)(chunk).to_dense(), articles))

    def _generate_chunks(self, day: int) -> Iterator[ClickLog]:
        rng = self._make_rng(2, check_integer("day", day, 0, self.days - 1))
        size = max(1, get_max_batch_rows(max(len(self.features), len(self.action_ids) * (self.pools == "random"))) // 4)
        with progress.track_task("Drawing events", self.events, "events") as advance:
            for start in range(0, self.events, size):
                event_indices = np.arange(start, min(start + size, self.events))
                yield self._sample_events(day * SECONDS_PER_DAY + event_indices * SECONDS_PER_DAY // self.events, rng)
                advance(len(event_indices))

    def _sample_events(self, times: Ints, rng: np.random.Generator) -> ClickLog:
        raw_pools, pool_index = self._make_pools(times, rng)
        logged_articles = raw_pools.actions[raw_pools.starts[pool_index] + rng.integers(raw_pools.sizes[pool_index])]
        contexts = self._users.sample(len(times), rng)
        user_factors = contexts.to_dense() @ self._weights
        affinity = np.einsum("ij,ij->i", user_factors[:, 1:], self._articles.latent[logged_articles])
        clicks = rng.random(len(times)) < _compute_sigmoid(
            user_factors[:, 0] + self._articles.bias[logged_articles] + affinity
        )
        present = find_unique_codes(raw_pools.actions)
        pools, renumbered = pooling.deduplicate_pools(
            pooling.make_pools(raw_pools.sizes, present.searchsorted(raw_pools.actions))
        )
        return make_unchecked_log(
            contexts,
            self.action_ids[present],
            present.searchsorted(logged_articles).astype(np.int32),
            pools,
            renumbered[pool_index],
            clicks.astype(np.uint8),
            timestamps=self._defaults.start + times,
            action_features=self._get_article_features(present) if self.format == "r6a" else None,
        )

    def _make_pools(self, times: Ints, rng: np.random.Generator) -> tuple[pooling.Pools, Ints]:
        arrival = self._articles.arrival
        if self.pools == "random":
            day_start = times[0] // SECONDS_PER_DAY * SECONDS_PER_DAY
            active_articles = np.flatnonzero((arrival < day_start + SECONDS_PER_DAY) & (self._departure > day_start))
            members = rng.permuted(np.tile(active_articles, (len(times), 1)), axis=1)[:, : self.pool_size]
            sizes = np.full(len(times), members.shape[1])
            return pooling.make_pools(sizes, members.ravel()), np.arange(len(times))
        changes = np.union1d(arrival, self._departure)
        periods, pool_index = np.unique(changes.searchsorted(times, "right") - 1, return_inverse=True)
        is_active = (arrival <= changes[periods, None]) & (changes[periods, None] < self._departure)
        return pooling.make_pools(is_active.sum(axis=1), is_active.nonzero()[1].astype(np.int32)), pool_index

    def _get_article_features(self, articles: Ints) -> FeatureMatrix:
        rows = np.column_stack([np.ones(len(articles)), self._articles.topics[articles]])
        if articles[0] == 0:
            rows = np.pad(rows, ((0, 0), (0, 1)))
            rows[0] = np.arange(rows.shape[1]) == len(self.features)
        return FeatureMatrix.from_numbers(make_numbered_features(rows.shape[1], "sparse"), rows)


def _normalize_vector(vector: np.ndarray) -> Floats:
    return vector / np.linalg.norm(vector)


def _compute_sigmoid(logits: Floats) -> Floats:
    return 1 / (1 + np.exp(-logits))


def _get_pool_mask(log: ClickLog) -> np.ndarray:
    return log.pools.get_mask(log.pool_index, len(log.action_ids))
