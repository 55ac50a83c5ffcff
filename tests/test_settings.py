"""docs/settings.md is the manual of the settings model, so the two are held together."""

import re
from pathlib import Path

import pytest

from proxy.settings import Settings, SettingsError, load_settings

PAGE = (Path(__file__).parents[1] / "docs/settings.md").read_text()
DOCUMENTED = dict(re.findall(r"^\| `--([a-z-]+)[^|]*\| ([^|]*) \|", PAGE, re.MULTILINE))


def test_every_flag_is_documented_with_its_default():
    fields = {name.replace("_", "-"): field for name, field in Settings.model_fields.items()}
    assert DOCUMENTED.keys() == fields.keys() - {"engine", "model", "tenant"}
    for flag, shown in DOCUMENTED.items():
        if isinstance(default := fields[flag].default, str | int | float):
            assert shown.startswith(f"`{default}`"), flag


def test_a_flag_beats_a_variable_which_beats_the_file(tmp_path, monkeypatch):
    (tmp_path / "gateway.toml").write_text("port = 1\nworkers = 1\nretries = 1\n")
    monkeypatch.setenv("RG_PORT", "2")
    monkeypatch.setenv("RG_WORKERS", "2")
    settings = load_settings({"config": tmp_path / "gateway.toml", "port": "3"})
    assert (settings.port, settings.workers, settings.retries) == (3, 2, 1)


@pytest.mark.parametrize("written", ["http://a:1, b:2/v1/", '["http://a:1/", "http://B:2/v1/chat/completions"]'])
def test_a_variable_holds_several_engines_however_they_are_written(monkeypatch, written):
    monkeypatch.setenv("RG_UPSTREAM", written)
    assert [engine.url for engine in load_settings({}).engines()] == ["http://a:1", "http://b:2"]


def test_an_error_names_the_flag_and_never_its_value():
    with pytest.raises(SettingsError, match=r"^--api-key: write it as TENANT:KEY") as refusal:
        load_settings({"api_key": ["hunter2"]})
    assert "hunter2" not in str(refusal.value)
