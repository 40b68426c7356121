"""Write the synthetic table that the README's second program reads: `python -m tools.shop`."""

import numpy as np
import pandas as pd

from tools.pages import ROOT

EVENTS = 6000
# Each item's latent position: target age and outdoor preference, both scaled to [-1, 1].
ITEMS = {
    "skateboard": (-0.9, 0.5),
    "headphones": (-0.7, -0.6),
    "tent": (0.0, 0.9),
    "novel": (0.2, -0.8),
    "binoculars": (0.9, 0.6),
    "teapot": (0.9, -0.4),
}
HOMES = {"city": -0.5, "suburb": 0.0, "village": 0.5}


def generate_shop_log() -> pd.DataFrame:
    """Each visitor sees a uniformly random item. Only age, home and walks affect the click probability."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "age": rng.integers(16, 80, EVENTS),
            "home": rng.choice(list(HOMES), EVENTS),
            "walks": rng.integers(0, 15, EVENTS),
            "device": rng.choice(["phone", "tablet", "laptop"], EVENTS),
            "visits": rng.geometric(0.2, EVENTS),
            "item": rng.choice(list(ITEMS), EVENTS),
        }
    )
    preferences = np.column_stack([(table.age - 48) / 32, table.home.map(HOMES) + (table.walks - 7) / 14])
    distances = np.square(preferences - [ITEMS[item] for item in table["item"]]).sum(axis=1)
    return table.assign(click=(rng.random(EVENTS) < 0.55 * np.exp(-0.8 * distances)).astype(int))


if __name__ == "__main__":
    generate_shop_log().to_csv(ROOT / "examples" / "shop.csv", index=False)
