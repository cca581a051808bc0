"""Compares the names that users depend on with the snapshots in surface/.

The surface is observed from outside (commands, a server, files), so that moving or renaming
internal code leaves this file unchanged. Key paths come from the frozen bundles in
release-e89170e/, so they do not depend on the built-in weights.

To rewrite the snapshots after an intended change:

    UPDATE_SURFACE=1 pytest tests/compatibility/test_public_surface.py
"""

import inspect
import json
import os
import re
import shutil
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import get_args, get_type_hints, is_typeddict
from urllib.parse import unquote_plus

import grpc
import onnx
import pytest
import requests
import yaml
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families
from safetensors import safe_open

import dragoman.client
import dragoman.errors
from dragoman.cli.main import main
from dragoman.client import Beam, Client, Exact, Greedy, Mbr, Sample, translate_request

# The only internal imports: no command prints the schema of the settings or of a recipe.
from dragoman.config.settings import ServerSettings
from dragoman.v1 import translation_pb2 as pb
from dragoman.zoo.training.config.recipe import Recipe
from load.support.harness import run_server
from load.support.monitoring import scrape_metrics, wait_until

REPOSITORY_ROOT = Path(__file__).parents[2]
SNAPSHOT_DIRECTORY = Path(__file__).with_name("surface")
RELEASE_DIRECTORY = Path(__file__).with_name("release-e89170e")
UPDATE_COMMAND = "UPDATE_SURFACE=1 pytest tests/compatibility/test_public_surface.py"
TIMEOUT_SECONDS = 60

SOURCE = "A dog runs in the park."
REFERENCE = "Ein Hund rennt im Park."
API_KEY = "surface-test-key-0123456789abcdef"
SERVER_CONFIG = """
zoo = "zoo"
default_model = "trained"
routes = { en-de = "trained" }
api_keys_file = "keys"
log_format = "json"
workers = 2

[experiments.trial]
arms = [
    { name = "control", model = "trained" },
    { name = "treatment", model = "trained", decoding = { greedy = {} } },
    { name = "follower", model = "trained", shadow = true },
]
"""
# The other labels' values are model names, hashes or numbers.
ENUMERABLE_LABELS = (
    "beam_size",
    "cause",
    "language_pair",
    "method",
    "outcome",
    "part",
    "rating",
    "status",
    "strategy",
    "traffic",
)


def assert_matches_snapshot(name, lines):
    """Compare the set of `lines` with surface/`name`.txt, or write it if UPDATE_SURFACE=1."""
    path = SNAPSHOT_DIRECTORY / f"{name}.txt"
    actual = set(lines)
    assert actual, f"nothing was observed for {path.name}"
    if os.environ.get("UPDATE_SURFACE") == "1":
        path.write_text("".join(f"{line}\n" for line in sorted(actual)), "utf-8")
    expected = set(path.read_text("utf-8").splitlines())
    differences = [f"- {line}" for line in sorted(expected - actual)]
    differences += [f"+ {line}" for line in sorted(actual - expected)]
    if differences:
        pytest.fail(
            f"The public surface differs from surface/{path.name} (- removed, + added):\n"
            + "\n".join(differences)
            + f"\nA removed line breaks users. If the change is intended, run: {UPDATE_COMMAND}",
            pytrace=False,
        )


def list_key_paths(value, prefix=""):
    """Yield the path of every key in a JSON `value`, as in `arms[].name`."""
    if isinstance(value, dict):
        for key, child in value.items():
            path = f"{prefix}.{key}" if prefix else key
            yield path
            yield from list_key_paths(child, path)
    elif isinstance(value, list):
        for child in value:
            yield from list_key_paths(child, f"{prefix}[]")


def list_schema_keys(schema, definitions, path=""):
    """Yield a line for every key path and choice of a JSON `schema`."""
    if reference := schema.get("$ref"):
        yield from list_schema_keys(definitions[reference.rpartition("/")[2]], definitions, path)
    for choice in schema.get("enum", ()):
        yield f"{path} choice {choice}"
    for alternative in schema.get("anyOf", ()):
        yield from list_schema_keys(alternative, definitions, path)
    if "items" in schema:
        yield from list_schema_keys(schema["items"], definitions, f"{path}[]")
    for child in schema.get("additionalProperties"), *schema.get("patternProperties", {}).values():
        if isinstance(child, dict):
            yield from list_schema_keys(child, definitions, f"{path}.*")
    for key, child in schema.get("properties", {}).items():
        child_path = f"{path}.{key}" if path else key
        yield child_path + (" required" if key in schema.get("required", ()) else "")
        yield from list_schema_keys(child, definitions, child_path)


def list_model_keys(model_class):
    """Return the lines of `list_schema_keys` for a pydantic `model_class`."""
    schema = model_class.model_json_schema()
    return list_schema_keys(schema, schema.get("$defs", {}))


def send_http_request(server, method, path, **options):
    with requests.Session() as session:
        session.trust_env = False  # Ignore proxy variables.
        session.headers["Authorization"] = f"Bearer {API_KEY}"
        return session.request(method, server.url + path, timeout=TIMEOUT_SECONDS, **options)


# Proto


def list_enum_values(enums, prefix):
    for enum in enums:
        for value in enum.value:
            yield f"enum {prefix}{enum.name}.{value.name} = {value.number}"


def list_message_fields(messages, prefix):
    for message in messages:
        name = prefix + message.name
        yield f"message {name}"
        for field in message.field:
            type_name = field.type_name or FieldDescriptorProto.Type.Name(field.type)
            type_name = type_name.removeprefix(".dragoman.v1.").removeprefix("TYPE_")
            if field.label == FieldDescriptorProto.LABEL_REPEATED:
                type_name = f"repeated {type_name}"
            elif field.proto3_optional:
                type_name = f"optional {type_name}"
            elif field.HasField("oneof_index"):
                type_name += f" in oneof {message.oneof_decl[field.oneof_index].name}"
            yield f"message {name}.{field.name} = {field.number}: {type_name}"
        yield from list_message_fields(message.nested_type, f"{name}.")
        yield from list_enum_values(message.enum_type, f"{name}.")


def test_proto_descriptor_matches_snapshot():
    descriptor = FileDescriptorProto.FromString(pb.DESCRIPTOR.serialized_pb)
    lines = [f"file {descriptor.name}", f"package {descriptor.package}"]
    lines += list_message_fields(descriptor.message_type, "")
    lines += list_enum_values(descriptor.enum_type, "")
    for service in descriptor.service:
        for method in service.method:
            request = ("stream " if method.client_streaming else "") + method.input_type
            response = ("stream " if method.server_streaming else "") + method.output_type
            lines.append(f"rpc {service.name}.{method.name}({request}) returns ({response})")
    assert_matches_snapshot("proto", lines)


# Python


def list_parameters(name, function):
    """Yield the positional parameters of `function` in order, and then each keyword."""
    positional = []
    for parameter in inspect.signature(function).parameters.values():
        text = parameter.name + ("" if parameter.default is parameter.empty else "=")
        if parameter.kind is parameter.VAR_KEYWORD:
            # The name of **options is not public; the keys of its Unpack[TypedDict] are.
            options = next(iter(get_args(parameter.annotation)), None)
            if is_typeddict(options):
                yield from (f"{name} keyword {key}=" for key in get_type_hints(options))
            else:
                yield f"{name} keyword **"
        elif parameter.kind is parameter.KEYWORD_ONLY:
            yield f"{name} keyword {text}"
        elif parameter.name != "self":
            positional.append(text)
    is_async = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
    yield f"{name}({', '.join(positional)})" + (" async" if is_async else "")


def test_python_api_matches_snapshot():
    lines = []
    for name in dragoman.client.__all__:
        member = getattr(dragoman.client, name)
        qualified_name = f"dragoman.client.{name}"
        if member is getattr(pb, name, None):
            lines.append(f"{qualified_name} is dragoman.v1.translation_pb2.{name}")
        elif inspect.isfunction(member):
            lines += list_parameters(qualified_name, member)
        else:
            if not inspect.isabstract(member):
                lines += list_parameters(qualified_name, member.__init__)
            for method_name, method in inspect.getmembers(member, inspect.isfunction):
                if method_name in ("__enter__", "__aenter__") or not method_name.startswith("_"):
                    lines += list_parameters(f"{qualified_name}.{method_name}", method)
    for name, member in inspect.getmembers(dragoman.errors, inspect.isclass):
        if issubclass(member, dragoman.errors.DragomanError):
            lines.append(f"dragoman.errors.{name} extends {member.__base__.__name__}")
    assert dragoman.errors.Overloaded("message", retry_seconds=2).retry_seconds == 2
    assert_matches_snapshot("python", lines)


# Configuration


def test_settings_keys_match_snapshot():
    assert_matches_snapshot("settings", list_model_keys(ServerSettings))


def test_settings_environment_variables_match_snapshot(monkeypatch):
    monkeypatch.delenv("DRAGOMAN_DEVICE")
    assert not ServerSettings().model_fields_set
    lines = []
    for name in ServerSettings.model_fields:
        variable = f"DRAGOMAN_{name.upper()}"
        with monkeypatch.context() as patch:
            patch.setenv(variable, "1")
            try:
                is_read = name in ServerSettings().model_fields_set
            except ValueError, dragoman.errors.InvalidArgument:
                is_read = True  # "1" is not valid for every setting.
        if is_read:
            lines.append(variable)
    assert_matches_snapshot("environment", lines)


def test_recipe_keys_match_snapshot():
    assert_matches_snapshot("recipe", list_model_keys(Recipe))


def test_helm_value_keys_match_snapshot():
    chart = REPOSITORY_ROOT / "deploy/helm/dragoman"
    values = yaml.safe_load((chart / "values.yaml").read_text("utf-8"))
    schema = json.loads((chart / "values.schema.json").read_text("utf-8"))
    definitions = schema.get("definitions", {}) | schema.get("$defs", {})
    groups = yaml.safe_load((chart / "files/rules.yml").read_text("utf-8"))["groups"]
    assert_matches_snapshot(
        "helm", [*list_key_paths(values), *list_schema_keys(schema, definitions)]
    )
    assert_matches_snapshot(
        "alerts",
        [rule.get("alert") or rule["record"] for group in groups for rule in group["rules"]],
    )


# Stored bundles


def test_exported_tensor_and_hyperparameter_names_match_snapshot(tiny_zoo):
    lines = []
    for manifest_path in tiny_zoo.glob("tiny-*/manifest.json"):
        bundle = manifest_path.parent
        manifest = json.loads(manifest_path.read_text("utf-8"))
        architecture = manifest["architecture"]
        lines += [f"{architecture} hyperparameter {key}" for key in manifest.pop("hyperparameters")]
        lines += [f"{architecture} pool {pool['name']}" for pool in manifest["pools"]]
        with safe_open(bundle / "weights.safetensors", "numpy") as weights:
            lines += [f"{architecture} tensor {name}" for name in weights.keys()]  # noqa: SIM118
        for path in bundle.glob("*.onnx"):
            graph = onnx.load(path, load_external_data=False).graph
            lines += [f"{architecture} {path.name} input {value.name}" for value in graph.input]
            lines += [f"{architecture} {path.name} output {value.name}" for value in graph.output]
        lines += [f"(every bundle) file {path.name}" for path in bundle.iterdir()]
        lines += [f"(every bundle) manifest {path}" for path in list_key_paths(manifest)]
    assert_matches_snapshot("bundles", lines)


# Server


@pytest.fixture(scope="module")
def configured_server(tmp_path_factory):
    """A server with an API key, an experiment and a frozen default model.

    The session's server has none of these, and its metrics depend on which tests have run.
    """
    directory = tmp_path_factory.mktemp("surface")
    shutil.copytree(RELEASE_DIRECTORY / "zoo/trained", directory / "zoo/trained")
    (directory / "keys").write_text(f"tester {API_KEY}\n")
    (directory / "server.toml").write_text(SERVER_CONFIG)
    with run_server(f"--config={directory / 'server.toml'}") as server:
        yield server


def scrape_metric_families(server):
    families = text_string_to_metric_families(scrape_metrics(server, API_KEY))
    return [
        family
        for family in families
        if family.name.startswith("dragoman_") and not family.name.endswith("_created")
    ]


@pytest.fixture(scope="module")
def exercised_server(configured_server):
    """`configured_server`, after requests that produce every metric and access-log key."""
    server = configured_server
    with Client(server.address, api_key=API_KEY) as client:
        strategies = [Greedy(), Sample(seed=1), Exact(max_expansions=5), Mbr(beam=Beam(size=2))]
        strategies += [Beam(size=size) for size in (1, 4, 16, 64, 65)]
        for strategy in strategies:
            client.translate(SOURCE, strategy=strategy, max_length=4)
        client.translate(SOURCE, study=True)
        client.score([(SOURCE, REFERENCE)])
        client.compare(SOURCE, ["trained", pb.Arm(model="trained", decoding={"greedy": {}})])
        client.list_models()
        list(client.stream([translate_request(SOURCE)]))
        with pytest.raises(dragoman.errors.UnknownModel):
            client.translate(SOURCE, model="missing")
        with pytest.raises(dragoman.errors.InvalidArgument):
            client.translate(SOURCE, strategy=Beam(size=100_000))
        with (
            Client(server.address) as anonymous_client,
            pytest.raises(dragoman.errors.Unauthenticated),
        ):
            anonymous_client.list_models()

        for is_good in True, False:
            response = client.translate(SOURCE, experiment="trial", caller_key=str(is_good))
            client.rate(response.assignment.feedback_token, good=is_good)
        # Too large for a shadow arm, and flagged because it is far longer than any training source.
        client.translate(f"{SOURCE} " * 8 + " " * 9000, experiment="trial", splitting="none")

        def has_run_shadow():
            client.translate(SOURCE, experiment="trial")  # A busy server drops shadow requests.
            samples = [
                sample for family in scrape_metric_families(server) for sample in family.samples
            ]
            return any(sample.labels.get("traffic") == "shadow" for sample in samples)

        wait_until(has_run_shadow)
    return server


def test_metric_names_and_labels_match_snapshot(exercised_server):
    lines = set()
    for family in scrape_metric_families(exercised_server):
        lines.add(f"{family.name} {family.type}")
        for sample in family.samples:
            label_names = sorted(sample.labels.keys() - {"le"})
            lines.add(f"{family.name} labels {{{', '.join(label_names)}}}")
            for label in sample.labels.keys() & ENUMERABLE_LABELS:
                lines.add(f"label {label}={sample.labels[label]}")
    lines.discard("label cause=load")  # Whether it occurs depends on timing.
    assert_matches_snapshot("metrics", lines)


def test_access_log_keys_match_snapshot(exercised_server):
    def read_access_log():
        records = []
        for line in exercised_server.log_path.read_text("utf-8").splitlines():
            with suppress(json.JSONDecodeError):  # A library's output, or a partial last line.
                records.append(json.loads(line))
        return [record for record in records if record["message"] == "request"]

    # The log is written asynchronously and in order.
    send_http_request(exercised_server, "GET", "/v1/models", headers={"X-Request-Id": "last"})
    wait_until(lambda: any(record.get("request_id") == "last" for record in read_access_log()))
    assert_matches_snapshot("access-log", [key for record in read_access_log() for key in record])


def test_http_routes_and_health_names_match_snapshot(configured_server):
    """Routes cannot be listed from outside, so this detects removals and not additions."""
    lines = []
    page = send_http_request(configured_server, "GET", "/")
    lines.append(f"GET / {page.status_code} {page.headers['Content-Type'].partition(';')[0]}")
    experiment_response = send_http_request(
        configured_server, "POST", "/v1/translate", json={"texts": [SOURCE], "experiment": "trial"}
    )
    token = experiment_response.json()["assignment"]["feedback_token"]
    for method, path, body in [
        ("GET", "/metrics", None),
        ("GET", "/v1/models", None),
        ("POST", "/v1/translate", {"texts": [SOURCE]}),
        ("POST", "/v1/score", {"items": [{"source": SOURCE, "candidates": [{"text": REFERENCE}]}]}),
        ("POST", "/v1/compare", {"texts": [SOURCE], "arms": [{"model": "trained"}]}),
        ("POST", "/v1/feedback", {"feedback_token": token, "rating": "RATING_GOOD"}),
    ]:
        response = send_http_request(configured_server, method, path, json=body)
        content_type = response.headers["Content-Type"].partition(";")[0]
        lines.append(f"{method} {path} {response.status_code} {content_type}")
    with grpc.insecure_channel(configured_server.address) as channel:
        stub = health_pb2_grpc.HealthStub(channel)
        for name in "", "liveness", "dragoman.v1.TranslationService":
            health = stub.Check(health_pb2.HealthCheckRequest(service=name), TIMEOUT_SECONDS)
            lines.append(f"health {name!r} {health.ServingStatus.Name(health.status)}")
    assert_matches_snapshot("routes", lines)


# Commands


def test_command_flags_match_snapshot(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "10000")  # No line of help text is wrapped.
    monkeypatch.setenv("PYTHON_COLORS", "0")

    def read_help(*arguments):
        with pytest.raises(SystemExit, match=r"^0$"):
            main([*arguments, "--help"])
        return capsys.readouterr().out

    lines = []
    commands = re.findall(r"^    ([a-z][\w-]*)", read_help(), re.MULTILINE)
    for arguments in [], *([command] for command in commands):
        command = " ".join(["dragoman", *arguments])
        # As in "  -i, --input FILE  help text".
        pattern = r"^  (-[\w-]+(?:, -[\w-]+)*)(?: (\S.*?))?(?:  .*)?$"
        for flags, metavar in re.findall(pattern, read_help(*arguments), re.MULTILINE):
            value = ""
            if metavar:
                value = f" {metavar}" if metavar.startswith("{") else " VALUE"
            lines += [f"{command} {flag}{value}" for flag in flags.split(", ")]
    assert_matches_snapshot("flags", lines)


@pytest.mark.parametrize(
    "command", ["translate", "score", "models", "compare", "evaluate", "diagnose"]
)
def test_json_output_keys_match_snapshot(
    command, configured_server, run_cli, tmp_path, monkeypatch
):
    monkeypatch.setenv("DRAGOMAN_API_KEY", API_KEY)
    monkeypatch.chdir(tmp_path)
    # Only a source of 16 words or more has the `halves` key of a diagnosis.
    Path("source").write_text(f"{SOURCE}\n{SOURCE[:-1]}, {SOURCE[:-1]}, {SOURCE}\n")
    Path("reference").write_text(f"{REFERENCE}\n{REFERENCE}\n")
    test_set = ["--source=source", "--reference=reference"]
    arguments = {
        "translate": [SOURCE, "--n-best=2", "--token-scores", "--alignment"],
        "score": ["--source=source", "--target=reference", "--alignment"],
        "models": [],
        "compare": [*test_set, "--arm=trained", "--system=other=reference", "--beam-sizes=1,8"],
        "evaluate": [*test_set, "--beam-sizes=1,8"],
        "diagnose": test_set,
    }[command]

    output = run_cli(command, *arguments, "--json", f"--server={configured_server.address}").out

    documents = [json.loads(line) for line in output.splitlines()]
    if command == "models":
        documents = [model for model in documents if model["name"] == "trained"]
    paths = [path for document in documents for path in list_key_paths(document)]
    assert_matches_snapshot(f"json-{command}", paths)


class FakePrometheusHandler(BaseHTTPRequestHandler):
    """Responds to the queries of `dragoman experiment` with two live arms and a shadow arm."""

    def do_GET(self):
        is_arm_query = "arm_start_seconds" in unquote_plus(self.path)
        series = self.list_arms() if is_arm_query else self.list_counters()
        result = [{"metric": labels, "value": [0, str(value)]} for labels, value in series]
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"status": "success", "data": {"result": result}}).encode())

    def list_arms(self):
        for arm, first_cohort, cohort_count in ("a", 0, 20), ("b", 20, 20), ("shadow", 0, 0):
            labels = {"experiment": "trial", "version": "1", "arm": arm, "model": "trained"}
            labels |= {"weights_sha256": "0", "search": "greedy"}
            yield labels | {"first_cohort": str(first_cohort), "cohorts": str(cohort_count)}, 1

    def list_counters(self):
        yield {"arm": "shadow", "counter": "dropped_shadows", "cause": "load"}, 1
        for cohort in range(40):
            labels = {"arm": "a" if cohort < 20 else "b", "cohort": str(cohort)}
            for counter in "requests", "answers", "sentences":
                yield labels | {"counter": counter}, 10
            for counter in "answer_seconds", "flagged_sentences":
                yield labels | {"counter": counter}, 1 + cohort % 3
            for rating in "good", "bad":
                yield labels | {"counter": "ratings", "rating": rating}, 1 + cohort % 2

    def log_message(self, *arguments):
        """Keep the access log out of the test output."""


def test_experiment_json_output_keys_match_snapshot(run_cli, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), FakePrometheusHandler) as prometheus:
        threading.Thread(target=prometheus.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("DRAGOMAN_PROMETHEUS", f"http://127.0.0.1:{prometheus.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        try:
            output = run_cli("experiment", "--json").out
        finally:
            prometheus.shutdown()
    assert_matches_snapshot("json-experiment", list_key_paths(json.loads(output)))
