import os
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from drawing import TINY_IVIT, draw_tissue, write_regions

import pathcli
from pathcli.cli.main import main
from pathcli.slides.sample import write_pyramid


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def crowding(tmp_path_factory, _own_cache):
    """An i-ViT that tells crowded regions from sparse ones, its data, and the run's result."""
    root = tmp_path_factory.mktemp("crowding")
    (root / "tiny.toml").write_text(TINY_IVIT)
    data = write_regions(root / "data", {"train": 3, "test": 2})
    result = pathcli.train("ivit", data, out=root / "model", recipe=root / "tiny.toml", steps=40)
    return SimpleNamespace(model=root / "model", data=data, result=result)


@pytest.fixture(scope="session")
def model():
    return pathcli.load_model(device="cpu")


@pytest.fixture(scope="session")
def real_data():
    """Public data sets, where they are at hand."""
    beside_checkout = Path(__file__).resolve().parents[2] / "shared" / "data"
    folder = Path(os.environ.get("PATHCLI_TEST_DATA", beside_checkout))
    if not folder.is_dir():
        pytest.skip("set PATHCLI_TEST_DATA to run on real data")
    return folder


@pytest.fixture
def slide():
    write_pyramid(Path("slide.tiff"), draw_tissue(150, 120)[0], 0.5)
    return Path("slide.tiff")


@pytest.fixture
def cli(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["pathcli", *map(str, arguments)])
        monkeypatch.setattr(signal, "signal", lambda *_: None)
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(status=stop.value.code or 0, out=out, err=err)

    return run
