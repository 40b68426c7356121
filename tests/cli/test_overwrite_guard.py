import pytest

TABLE = "item,click,age\n" + "".join(f"{'ab'[n % 2]},{n % 3 == 0:d},{n}\n" for n in range(30))
COLUMNS = "--action item --reward click --context age"


@pytest.fixture
def directory(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs" / "log.csv").write_text(TABLE)
    (tmp_path / "items.csv").write_text("item,size\na,1\nb,2\n")
    (tmp_path / "link.csv").symlink_to("logs/log.csv")
    assert cli(*f"clicks fit logs {COLUMNS} -o model.npz".split()).status == 0
    return tmp_path


@pytest.mark.parametrize(
    "command",
    [
        f"fit logs/log.csv {COLUMNS} -o logs/log.csv",
        f"fit logs {COLUMNS} -o logs/../logs/log.csv",
        f"fit link.csv {COLUMNS} -o new.npz --vectors logs/log.csv",
        f"fit logs {COLUMNS} --action-features items.csv -o items.csv",
        f"fit logs {COLUMNS} --update model.npz -o new.npz --vectors model.npz",
        f"fit logs {COLUMNS} -o model.npz --vectors model.npz",
        f"convert logs/log.csv {COLUMNS} -o link.csv",
        "recommend model.npz logs/log.csv -o logs/log.csv",
        "recommend model.npz logs/log.csv -o model.npz",
    ],
)
def test_guard_rejects_conflicting_output_path(command, cli, directory):
    def read_files():
        return {path: path.read_bytes() for path in directory.rglob("*.*")}

    before, result = read_files(), cli("clicks", *command.split())
    assert result.status == 2 and "output" in result.err
    assert read_files() == before


def test_guard_allows_in_place_model_update(cli, directory):
    (directory / "next.csv").write_text(TABLE.replace(",2", ",7"))
    updated = cli(*f"clicks fit next.csv {COLUMNS} --update model.npz -o model.npz --json".split())
    assert updated.json["events"] == 60
