from compression import bz2, gzip, lzma, zstd

import numpy as np
import pytest

from fastabs import InputError, SyntheticClicks, read_clicks
from tests.naive import webscope as naive


@pytest.mark.parametrize("format", ["r6b", "r6a"])
@pytest.mark.parametrize("pools", ["steady", "shuffled", "random"])
def test_write_matches_generated_log(format, pools, tmp_path):
    days = SyntheticClicks(400, days=2, format=format, pools=pools, seed=3)
    days.write(tmp_path / "day", 1)
    days.write(tmp_path / "day.gz", 1)
    events, bad_lines = naive.parse_text((tmp_path / "day").read_bytes())
    assert not bad_lines and naive.get_event_rows(events) == naive.get_log_rows(days.log(1))
    assert (tmp_path / "day.gz").read_bytes()[:2] == b"\x1f\x8b"
    assert read_clicks(tmp_path / "day.gz") == read_clicks(tmp_path / "day")


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma), ("zst", zstd)])
def test_write_compresses_reproducibly_by_suffix(suffix, module, tmp_path):
    days = SyntheticClicks(50, seed=0)
    paths = [tmp_path / name for name in ("day", f"first.{suffix}", f"second.{suffix}")]
    for path in paths:
        days.write(path)
    text, first, second = (path.read_bytes() for path in paths)
    assert first == second and module.decompress(first) == text


def test_r6b_matches_real_data_statistics():
    log = SyntheticClicks(60_000, seed=0).log()
    contexts = log.contexts()
    assert (len(log.action_ids), contexts.shape[1]) == (49, 136)
    assert contexts[:, 0].all()
    assert np.mean(contexts.sum(axis=1) == 1) == pytest.approx(0.37, abs=0.01)
    used = contexts[:3000, contexts.any(axis=0)]
    assert len({column.tobytes() for column in used.T}) < used.shape[1] < 136
    assert log.rewards.mean() == pytest.approx(0.037, abs=0.003)
    assert log.pool_sizes.mean() == pytest.approx(38, abs=1.5)


def test_r6a_matches_real_data_statistics():
    log = SyntheticClicks(5000, format="r6a", seed=0).log()
    np.testing.assert_allclose(log.contexts()[:, 1:].sum(axis=1), 1)
    assert log.action_features.to_dense()[0].tolist() == [0, 0, 0, 0, 0, 0, 1]
    assert np.mean([log.action_ids[0] in log.pool(i) for i in range(5000)]) > 0.8
    assert 19 <= log.pool_sizes.min() <= log.pool_sizes.max() <= 24


def test_fifteen_days_are_consecutive_with_652_articles():
    days = SyntheticClicks(500, days=15, seed=0)
    logs = [days.log(day) for day in range(15)]
    assert len(np.unique(np.concatenate([log.action_ids for log in logs]))) == 652
    assert (np.diff(np.concatenate([log.timestamps for log in logs])) >= 0).all()
    assert SyntheticClicks(500, days=2, seed=0).log(1) == logs[1] != SyntheticClicks(500, days=2, seed=1).log(1)


def test_clicks_match_click_probabilities():
    days = SyntheticClicks(60_000, articles=6, pool_size=4, features=20, rank=2, click_rate=0.2, seed=0)
    log = days.log()
    probabilities = days.click_probabilities(log)
    logged_probabilities = probabilities[np.arange(len(log)), log.action_index]
    for group in np.array_split(logged_probabilities.argsort(), 5):
        assert log.rewards[group].mean() == pytest.approx(logged_probabilities[group].mean(), abs=0.015)
    logits = np.log(probabilities / (1 - probabilities))[:500]
    assert np.linalg.matrix_rank(logits - logits[0] - (logits - logits[0])[:, :1], 1e-8) == 2
    best = days.best_choices(log)
    replay = log.rewards[best == log.actions].sum() / (log.rewards / log.pool_sizes).sum()
    assert days.true_nctr(log, best) == pytest.approx(replay, abs=0.06) and replay > 1.2
    assert days.true_nctr(log, log.actions) == pytest.approx(1, abs=0.01)
    with pytest.raises(InputError, match="not in its event's pool"):
        days.true_nctr(log, np.zeros(len(log), int))


@pytest.mark.parametrize("format", ["r6b", "r6a"])
@pytest.mark.parametrize("shape", [{"articles": 1}, {"features": 2}, {"pool_size": 1}, {"features": 700}])
def test_write_round_trips_extreme_shapes(format, shape, tmp_path):
    days = SyntheticClicks(20, days=2, format=format, seed=0, **shape)
    for day in range(2):
        days.write(tmp_path / "day", day)
        assert naive.get_log_rows(read_clicks(tmp_path / "day")) == naive.get_log_rows(days.log(day))
