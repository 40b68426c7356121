"""Reference parser of the Webscope formats, one line and one token at a time."""

import math
import re
from dataclasses import dataclass

VALUE = re.compile(rb"(\d+):([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)")


class InvalidLineError(Exception):
    pass


@dataclass
class Event:
    time: int
    article: int
    click: int
    user: dict
    pool: dict  # From each article to its features.


def parse_integer(token):
    if not token.isdigit() or len(token) > 19 or int(token) >= 2**63:
        raise InvalidLineError
    return int(token)


def parse_features(tokens, has_values, max_features):
    features = {}
    for token in tokens:
        match = VALUE.fullmatch(token)
        if has_values and not match:
            raise InvalidLineError
        number, value = (parse_integer(match[1]), float(match[2])) if has_values else (parse_integer(token), 1.0)
        if not 0 < number <= max_features or not math.isfinite(value) or (has_values and number in features):
            raise InvalidLineError
        features[number] = value
    return features


def drop_zeros(values):
    return {number: value for number, value in values.items() if value}


def parse_line(line, has_values, max_features, max_pool_size):
    sections = [[]]
    for token in re.findall(rb"[^ \t]+", line):
        if token.startswith(b"|"):
            sections.append([])
        sections[-1].append(token)
    if len(sections) < 3 or len(sections[0]) != 3 or sections[1][0] != b"|user":
        raise InvalidLineError
    (time, article, click), (_, *user), *pool_sections = sections
    pool = {
        parse_integer(name[1:].removeprefix(b"id-")): parse_features(rest, has_values, max_features)
        for name, *rest in pool_sections
    }
    article = parse_integer(article.removeprefix(b"id-"))
    if click not in (b"0", b"1") or article not in pool or not len(pool) == len(pool_sections) <= max_pool_size:
        raise InvalidLineError
    if any(bool(values) != has_values for values in pool.values()):
        raise InvalidLineError
    return Event(parse_integer(time), article, int(click), parse_features(user, has_values, max_features), pool)


def is_truncated(pool, previous_pool, known_articles, unterminated):
    pool, previous_pool = list(pool), list(previous_pool)
    if unterminated and len(pool) < len(previous_pool) and pool == previous_pool[: len(pool)]:
        return True
    last = pool[-1]
    is_prefix = any(other >= 100_000 and str(other).startswith(str(last)) for other in previous_pool)
    return last not in known_articles and last < 100_000 and is_prefix


def parse_text(text, max_features=4096, max_pool_size=10_000):
    """Return the valid events, and the line numbers of the invalid lines."""
    events, bad_lines, known_articles = [], [], {}
    lines = re.split(rb"\r\n|\r|\n", text)
    for number, line in enumerate(lines, 1):
        line = line.removeprefix(b"\xef\xbb\xbf")
        if not line.strip(b" \t"):
            continue
        try:
            event = parse_line(
                line, any(known_articles.values()) if events else b":" in line, max_features, max_pool_size
            )
            if any(
                drop_zeros(known_articles.get(id, values)) != drop_zeros(values) for id, values in event.pool.items()
            ):
                raise InvalidLineError
            if events and is_truncated(event.pool, events[-1].pool, known_articles, number == len(lines)):
                raise InvalidLineError
        except InvalidLineError:
            bad_lines.append(number)
            continue
        events.append(event)
        known_articles = event.pool | known_articles
    return events, bad_lines


def get_event_rows(events):
    """Convert events to the form that `get_log_rows` returns."""
    return [
        (e.time, e.article, e.click, drop_zeros(e.user), {id: drop_zeros(values) for id, values in e.pool.items()})
        for e in events
    ]


def get_log_rows(log):
    def to_sparse_dict(row):
        return {int(column) + 1: row[column] for column in row.nonzero()[0]}

    action_features = (
        {} if log.action_features is None else dict(zip(log.action_ids, log.action_features.to_dense(), strict=True))
    )
    pools = [
        {id: to_sparse_dict(action_features[id]) if action_features else {} for id in log.pool(i)}
        for i in range(len(log))
    ]
    return list(zip(log.timestamps, log.actions, log.rewards, map(to_sparse_dict, log.contexts()), pools, strict=True))
