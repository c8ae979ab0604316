import json
import shutil

import pytest

from tests.released.cases import FILES, HERE


@pytest.fixture
def files(tmp_path, monkeypatch):
    """A copy of the release's files, as the working folder."""
    folder = shutil.copytree(FILES, tmp_path / "files")
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture(scope="session")
def released():
    return {name: set(x) for name, x in json.loads((HERE / "surface.json").read_text()).items()}


@pytest.fixture(scope="session")
def expected():
    return json.loads((HERE / "expected.json").read_text())
