"""Baseline log readers in NumPy, without validation."""

import numpy as np


def read_webscope(path):
    """Return the actions, clicks, features and pools. A pool's text is parsed only when it changes."""
    prefixes, users, pools, previous_articles, pool = [], [], [], None, None
    with open(path, "rb") as file:
        for line in file:
            prefix, user, articles = line.split(b"|", 2)
            if articles != previous_articles:
                previous_articles = articles
                pool = [int(entry.split(maxsplit=1)[0].removeprefix(b"id-")) for entry in articles.split(b"|")]
            prefixes.append(prefix)
            users.append(user[5:])
            pools.append(pool)
    _, actions, clicks = np.fromstring(b"".join(prefixes).replace(b"id-", b""), np.int64, sep=" ").reshape(-1, 3).T
    features = np.fromstring(b"".join(users).replace(b":", b" "), sep=" ")
    return actions, clicks, features, pools
