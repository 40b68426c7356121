import io

import pytest

from fastabs import plots

LABELS = ["$x^$", "_baseline", "$5 or $6"]


def draw_sensitivity():
    run = {"seed": 0, "episode": 1, "return": 1.0, "diverged": False}
    rows = [{"basis": label, "$a^$": alpha} | run for label in LABELS for alpha in (0.1, 0.2)]
    return plots.sensitivity_curves(rows, "$a^$")


@pytest.mark.parametrize(
    "draw", [lambda: plots.step_curves({label: [[9, 4]] for label in LABELS}, title=LABELS[0]), draw_sensitivity]
)
def test_legend_shows_labels_literally(draw):
    figure = draw()
    figure.savefig(io.BytesIO(), dpi=10)
    legends = [*figure.legends, *filter(None, (axes.get_legend() for axes in figure.axes))]
    text = " ".join(entry.get_text() for legend in legends for entry in legend.get_texts())
    assert all(label.replace("$", r"\$") in text for label in LABELS)
