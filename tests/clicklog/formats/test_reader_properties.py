import random

import pytest

from tests.clicklog.formats import reader_properties as properties


@pytest.mark.parametrize(
    ("check", "samples"),
    [
        (properties.check_vowpal_wabbit, properties.VOWPAL_WABBIT_SAMPLES),
        (properties.check_table, properties.TABLE_SAMPLES),
    ],
    ids=["vowpal_wabbit", "table"],
)
def test_mutated_sample_gives_valid_log_or_input_error(check, samples):
    rng = random.Random(0)
    for _ in range(150):
        data, donor = bytearray(rng.choice(samples)), rng.choice(samples)
        start, donor_start = rng.randrange(len(data)), rng.randrange(len(donor))
        data[start : start + rng.randrange(4)] = donor[donor_start : donor_start + rng.randrange(4)]
        check(bytes(data), 0)


def test_samples_are_valid():
    assert all(properties.try_read(sample) for sample in properties.VOWPAL_WABBIT_SAMPLES)
    options = {"action": "a", "reward": "r", "context": "*", **properties.TABLE_ROLES}
    assert all(properties.try_read(sample, **options) for sample in properties.TABLE_SAMPLES)
