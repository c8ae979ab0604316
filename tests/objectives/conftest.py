import pytest

import jshard.models
from tests.data.samples import write_tokenizer
from tests.objectives.samples import TEMPLATE


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """The folder of a checkpoint with a chat template."""
    folder = tmp_path_factory.mktemp("base")
    model = jshard.models.create("llama-tiny", layers=2, vocabulary=260)
    tokenizer = write_tokenizer(folder / "tokenizer", chat_template=TEMPLATE, pad_token="</s>")
    jshard.models.export(model, folder / "model", tokenizer=tokenizer)
    return str(folder / "model")
