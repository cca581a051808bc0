"""The settings of a server or a local client.

In order of precedence, they come from flags or keyword arguments, `DRAGOMAN_*` variables, a TOML
file, and the defaults here. Each field's description is the --help text of its flag.
"""

import json
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, override

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, model_validator
from pydantic_settings import (
    BaseSettings,
    NoDecode,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
    SettingsError,
    TomlConfigSettingsSource,
)

from dragoman.config.hosts import is_loopback_host
from dragoman.config.limits import MAX_ARMS
from dragoman.errors import InvalidArgument

MIN_ARM_FRACTION = 0.01  # A smaller arm would need over 1,000 cohorts.
ARM_FRACTION_TOLERANCE = 1e-9
# In the file, a relative path in these settings starts at the file's directory.
PATH_SETTING_NAMES = ("zoo", "tls_cert", "tls_key", "tls_client_ca", "api_keys_file")
LANGUAGE_TAG_REGEX = r"[a-z]{2,3}(_[a-z0-9]{2,8})*"
# Matches a key of `routes` after it is converted to lowercase.
ROUTE_KEY_PATTERN = re.compile(
    rf"({LANGUAGE_TAG_REGEX}|\*)-{LANGUAGE_TAG_REGEX}"  # en-pt_br or *-fr
    rf"|{LANGUAGE_TAG_REGEX}-\*"  # en-*
    r"|(?!translate$)[a-z][a-z0-9_]{0,63}"  # A task, such as summarize.
)

CaseInsensitive = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
ExperimentIdentifier = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$")]


def parse_routes(value: object) -> dict[str, str]:
    """Parse a table, a JSON object or "en-fr=MODEL,summarize=MODEL" into models by lowercase key.

    Raises:
        ValueError: If `value` has another type, or an entry is malformed or duplicated.
    """
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = json.loads(value)
    if isinstance(value, str):
        assignments = [entry.partition("=") for entry in value.split(",") if entry.strip()]
        entries = [(raw_key, model) for raw_key, _, model in assignments]
    elif isinstance(value, Mapping):
        entries = list(value.items())
    else:
        raise ValueError("must be a table, or a string such as en-fr=MODEL,summarize=MODEL")
    routes: dict[str, str] = {}
    for raw_key, model in entries:
        key = str(raw_key).strip().lower()
        if not ROUTE_KEY_PATTERN.fullmatch(key):
            raise ValueError(
                f"{raw_key!r} is neither a pair, such as en-fr, en-pt_BR or *-fr, "
                "nor a task other than translate, such as summarize"
            )
        if not isinstance(model, str) or not model.strip():
            raise ValueError(f"{key} needs a model's name, as in {key}=MODEL")
        if key in routes:
            raise ValueError(f"{key} is given twice")
        routes[key] = model.strip()
    return routes


class ConfigFileSource(TomlConfigSettingsSource):
    """The TOML source, for a file that may be spelled like the flags and that must exist."""

    @override
    def __call__(self) -> dict[str, Any]:
        """Return the values that this settings class has and that no earlier source has set."""
        return {
            name: value
            for name, value in super().__call__().items()
            # One file serves every command, so `Settings` ignores the server's keys.
            if name in self.settings_cls.model_fields
            # An override replaces a whole table such as `routes`; pydantic would merge the two.
            and name not in self.current_state
        }

    @override
    def _read_files(self, files: Any, deep_merge: bool = False) -> dict[str, Any]:
        # The base class would skip a missing file or a pipe, and would reject a byte order mark.
        path = Path(files)
        try:
            table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        except OSError as error:
            raise InvalidArgument(f"{path}: {error.strerror}") from None
        except ValueError as error:
            raise InvalidArgument(f"{path} is not TOML in UTF-8: {error}") from None
        values = {name.lower().replace("-", "_"): value for name, value in table.items()}
        known_names = [name for name in ServerSettings.model_fields if name != "config"]
        if unknown_names := values.keys() - known_names:
            raise InvalidArgument(
                f"{path}: no setting is called {', '.join(sorted(unknown_names))}; "
                f"the settings are {', '.join(known_names)}"
            )
        for name in PATH_SETTING_NAMES:
            if isinstance(values.get(name), str):
                values[name] = path.parent / Path(values[name]).expanduser()
        return values


class Settings(BaseSettings):
    """The settings of the pipeline, in a server or in a local client."""

    model_config = SettingsConfigDict(env_prefix="DRAGOMAN_", env_ignore_empty=True, frozen=True)

    config: Path | None = None  # The TOML file.
    zoo: Path | None = Field(
        None, description="directory of model bundles to serve in addition to the built-in models"
    )
    default_model: str = Field("transformer", description="model for requests that name no model")
    routes: Annotated[dict[str, str], NoDecode, BeforeValidator(parse_routes)] = Field(
        {},
        description="default model per language pair or task, as in en-fr=MODEL,summarize=MODEL",
    )
    device: Annotated[Literal["auto", "cpu", "cuda"], CaseInsensitive] = Field(
        "auto", description="device that runs the models: auto, cpu or cuda"
    )
    precision: Annotated[Literal["auto", "int8", "float16", "float32"], CaseInsensitive] = Field(
        "auto",
        description="numeric precision: int8, float16, float32, "
        "or auto for int8 on the CPU and float16 on CUDA",
    )
    workers: int | None = Field(
        None,
        ge=1,
        le=1024,
        description="number of decoding threads (default: one per CPU core, or 2 on CUDA)",
    )
    batch_rows: int | None = Field(
        None,
        ge=1,
        le=8192,
        description="maximum number of hypotheses in a batch (default: 128, or 1024 on CUDA)",
    )
    max_queued_sentences: int = Field(
        20_000, ge=1, description="number of queued sentences above which requests are rejected"
    )
    max_state_mib: int = Field(
        4096,
        ge=1,
        description="maximum model state (KV cache) that running searches may reserve, in MiB",
    )
    max_request_expansions: int = Field(
        50_000_000,
        ge=1,
        description="maximum number of prefixes that one request may expand in the worst case",
    )

    @classmethod
    def load(cls, config: Path | None = None, **overrides: Any) -> Self:
        """Read and validate the settings from all sources.

        Args:
            config: The TOML file. The default is DRAGOMAN_CONFIG, or else no file.
            **overrides: Values that take precedence over the variables and the file.

        Raises:
            InvalidArgument: If the file cannot be read, or a setting is unknown or invalid.
        """
        if config:
            overrides["config"] = config
        try:
            return cls(**overrides)
        except ValidationError as error:
            raise InvalidArgument.from_validation_error(error) from None
        except SettingsError as error:
            raise InvalidArgument(f"{error}: it must be JSON") from None

    @classmethod
    @override
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        """Return the sources, highest precedence first. Either of the first two names the file."""
        config_path = init_settings().get("config") or env_settings().get("config")
        if not config_path:
            return init_settings, env_settings
        return init_settings, env_settings, ConfigFileSource(settings_cls, config_path)


class ArmSettings(BaseModel, extra="forbid", frozen=True):
    """One arm of an experiment: a model and a search."""

    name: ExperimentIdentifier
    model: str
    decoding: dict[str, Any] = {}  # The JSON form of the API's Decoding message.
    weight: float = Field(1, gt=0, le=1e9)  # Its traffic, relative to the other arms'.
    shadow: bool = False  # Whether it gets a copy of every request, and its output is discarded.


class ExperimentSettings(BaseModel, extra="forbid", frozen=True):
    """An A/B experiment. Its first arm is the control."""

    arms: list[ArmSettings] = Field(min_length=2, max_length=MAX_ARMS)
    default: bool = False  # Whether it gets the requests that name no model, search or experiment.

    @model_validator(mode="after")
    def _validate_arms(self) -> Self:
        if len({arm.name for arm in self.arms}) < len(self.arms):
            raise ValueError("arm names must be unique")
        if self.arms[0].shadow:
            raise ValueError("the first arm is the control, and cannot be a shadow")
        if any(arm.shadow and "weight" in arm.model_fields_set for arm in self.arms):
            raise ValueError("weight cannot be set on an arm with shadow = true")
        weights = [arm.weight for arm in self.arms if not arm.shadow]
        if min(weights) / sum(weights) < MIN_ARM_FRACTION - ARM_FRACTION_TOLERANCE:
            raise ValueError(f"each arm needs {MIN_ARM_FRACTION:.0%} of the weight, or more")
        return self


class ServerSettings(Settings):
    """The settings of `dragoman serve`."""

    host: str = Field("127.0.0.1", min_length=1, description="address to listen on")
    port: int = Field(50051, ge=0, le=65535, description="gRPC port, or 0 for any free port")
    http_port: int = Field(
        9464, ge=0, le=65535, description="HTTP port for the JSON API, the playground and /metrics"
    )
    http_hosts: str = Field(
        "", description="comma-separated hostnames that the HTTP port accepts besides localhost"
    )
    shutdown_seconds: float = Field(
        20, ge=0, le=3600, description="seconds that running requests have to finish at shutdown"
    )
    linger_seconds: float = Field(
        2,
        ge=0,
        le=3600,
        description="seconds to keep accepting requests after SIGTERM, while reporting not ready",
    )
    health_port: int | None = Field(
        None, ge=0, le=65535, description="extra plaintext gRPC port that serves only health checks"
    )
    stuck_seconds: float = Field(
        60, gt=0, description="seconds that one decoding step may take before liveness fails"
    )
    reload_seconds: float = Field(
        2,
        ge=0,
        le=86_400,
        description="seconds between checks for changed models, settings, keys and certificates, "
        "or 0 to reload only on SIGHUP",
    )
    max_connection_age_seconds: float = Field(
        60,
        ge=1,
        le=1e6,
        description="seconds after which a client must reconnect, so that it finds new replicas",
    )
    max_queue_seconds: float = Field(
        2,
        gt=0,
        le=1e6,
        description="estimated seconds of queued work above which requests are rejected",
    )
    max_requests_mib: int = Field(
        8, ge=1, description="maximum total size of the large requests in progress, in MiB"
    )
    max_streams: int = Field(32, ge=1, description="maximum number of open streams")
    tls_cert: Path | None = Field(
        None, description="PEM certificate chain that enables TLS on the gRPC and HTTP ports"
    )
    tls_key: Path | None = Field(None, description="PEM private key of the TLS certificate")
    tls_client_ca: Path | None = Field(
        None, description="PEM file of the CAs that verify client certificates, for mutual TLS"
    )
    api_keys_file: Path | None = Field(
        None, description="file of API keys, with NAME KEY [REQUESTS_PER_SECOND] on each line"
    )
    rate_limit: float = Field(
        0,
        ge=0,
        le=1e9,
        description="requests per second for API keys that have no rate, or 0 for no limit",
    )
    allow_unauthenticated: bool = Field(
        False, description="allow a non-loopback host without API keys or client certificates"
    )
    allow_plaintext_keys: bool = Field(
        False, description="allow API keys on a non-loopback host without TLS"
    )
    log_format: Annotated[Literal["auto", "json", "text"], CaseInsensitive] = Field(
        "auto", description="log format: json, text, or auto for text on a terminal and else json"
    )
    log_requests: Annotated[Literal["all", "failed", "none"], CaseInsensitive] = Field(
        "all", description="requests to write to the access log: all, failed or none"
    )
    otlp_endpoint: str = Field(
        "", description="OpenTelemetry collector to send traces to, as in http://localhost:4317"
    )
    experiments: dict[ExperimentIdentifier, ExperimentSettings] = {}

    @property
    def is_loopback(self) -> bool:
        """Whether `host` is reachable only from this computer."""
        return is_loopback_host(self.host)

    @model_validator(mode="after")
    def _validate_combinations(self) -> Self:
        if bool(self.tls_cert) != bool(self.tls_key) or (self.tls_client_ca and not self.tls_cert):
            raise ValueError("TLS needs both tls_cert and tls_key")
        if self.rate_limit and not self.api_keys_file:
            raise ValueError("rate_limit is for each key, and so needs api_keys_file")
        has_authentication = self.api_keys_file or self.tls_client_ca
        if not (self.is_loopback or has_authentication or self.allow_unauthenticated):
            raise ValueError(
                f"host {self.host} would let anyone call this server; "
                "give api_keys_file or tls_client_ca, or else set allow_unauthenticated"
            )
        is_loopback_or_tls = self.is_loopback or self.tls_cert
        if self.api_keys_file and not (is_loopback_or_tls or self.allow_plaintext_keys):
            raise ValueError(
                f"API keys would reach host {self.host} unencrypted; give tls_cert and tls_key, "
                "or if a proxy or a service mesh encrypts them, set allow_plaintext_keys"
            )
        default_count = sum(experiment.default for experiment in self.experiments.values())
        if default_count > 1:
            raise ValueError("experiments: only one can be the default")
        return self
