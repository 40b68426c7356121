import csv

from fastabs import read_clicks
from fastabs.io.csv_output import write_csv

TEXTS = ["=1+1", "+47 22", "-10% off", "-5", "@home", "＝1", "'=1+1", "''-5", "'quoted", 'a "b"', "a,b"]


def test_text_reads_back_equal_and_is_never_a_formula(tmp_path):
    write_csv(path := tmp_path / "out.csv", ["=id", "reward"], [[TEXTS, [1] * len(TEXTS)]])
    assert read_clicks(path, action="=id", reward="reward").actions.tolist() == TEXTS
    with path.open(newline="", encoding="utf-8") as file:
        assert [cell for cell, _ in csv.reader(file) if cell[0] in "=+-@＝"] == ["-5"]
