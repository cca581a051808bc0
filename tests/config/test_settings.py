"""Settings: the precedence of their sources, the configuration file, and validation."""

import json

import pytest

from dragoman.config.settings import ServerSettings, Settings
from dragoman.errors import InvalidArgument
from support.helpers import EXPERIMENT_TOML


@pytest.fixture
def config_path(tmp_path):
    return tmp_path / "dragoman.toml"


def test_flags_override_variables_and_variables_override_file(config_path, monkeypatch):
    config_path.write_text("port = 1\nhttp_port = 1\nworkers = 1\n")
    monkeypatch.setenv("DRAGOMAN_CONFIG", str(config_path))
    monkeypatch.setenv("DRAGOMAN_PORT", "2")
    monkeypatch.setenv("DRAGOMAN_HTTP_PORT", "2")

    settings = ServerSettings.load(port="3")

    assert (settings.port, settings.http_port, settings.workers) == (3, 2, 1)
    assert settings.host == "127.0.0.1"
    assert settings.config == config_path


def test_config_argument_overrides_config_variable(config_path, monkeypatch):
    config_path.write_text("workers = 3")
    monkeypatch.setenv("DRAGOMAN_CONFIG", str(config_path.with_name("missing.toml")))

    assert Settings.load(config_path).workers == 3


def test_override_replaces_whole_table_of_file(config_path, monkeypatch):
    config_path.write_text('routes = { en-fr = "a" }\n' + EXPERIMENT_TOML)
    arms = [{"name": "a", "model": "attention"}, {"name": "b", "model": "transformer"}]
    monkeypatch.setenv("DRAGOMAN_EXPERIMENTS", json.dumps({"other": {"arms": arms}}))

    settings = ServerSettings.load(config_path, routes={"en-es": "b"})

    assert settings.routes == {"en-es": "b"}
    assert list(settings.experiments) == ["other"]


def test_file_accepts_flag_spelling_and_windows_encoding(config_path):
    text = 'Batch-Rows = 7\r\nPRECISION = "Float32"\r\nport = 1\r\n'
    config_path.write_bytes(text.encode("utf-8-sig"))

    settings = Settings.load(config_path)

    assert (settings.batch_rows, settings.precision) == (7, "float32")


def test_relative_path_starts_at_directory_of_file(config_path):
    config_path.write_text('zoo = "models"')

    assert Settings.load(config_path).zoo == config_path.parent / "models"


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b"prot = 1", "no setting is called prot; the settings are zoo, "),
        (b"port = 70000", "port: .* 65535"),
        (b"port: 1", "is not TOML"),
        ("port = 1".encode("utf-16"), "is not TOML in UTF-8"),
    ],
)
def test_invalid_file_is_rejected_with_cause(config_path, content, expected_message):
    config_path.write_bytes(content)

    with pytest.raises(InvalidArgument, match=expected_message):
        ServerSettings.load(config_path)


def test_missing_file_is_rejected(config_path):
    with pytest.raises(InvalidArgument, match=r"dragoman\.toml: No such file"):
        Settings.load(config_path)


def test_malformed_json_variable_is_rejected(monkeypatch):
    monkeypatch.setenv("DRAGOMAN_EXPERIMENTS", "{")

    with pytest.raises(InvalidArgument, match=r"experiments.*must be JSON"):
        ServerSettings.load()


def test_unknown_keyword_is_rejected():
    with pytest.raises(InvalidArgument) as raised:
        Settings.load(precison="float32")

    assert raised.value.field == "precison"


def test_non_loopback_host_requires_authentication_or_opt_out():
    with pytest.raises(InvalidArgument, match="allow_unauthenticated"):
        ServerSettings.load(host="0.0.0.0", tls_cert="a", tls_key="b")
    for overrides in {"api_keys_file": "keys"}, {"allow_unauthenticated": True}:
        assert not ServerSettings.load(
            host="0.0.0.0", allow_plaintext_keys=True, **overrides
        ).is_loopback
