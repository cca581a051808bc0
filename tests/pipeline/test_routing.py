"""Routing of requests that name no model, at start and across reloads."""

import json
import logging
import shutil
from contextlib import closing, suppress
from itertools import product
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dragoman.bundle.manifest import LanguagePair
from dragoman.bundle.tasks import TaskQuery
from dragoman.client import Client, LocalClient, translate_request
from dragoman.config.settings import ServerSettings, Settings
from dragoman.errors import DragomanError, InvalidArgument, UnknownModel
from dragoman.pipeline.dispatch import handle_request_blocking
from dragoman.pipeline.models.routing import Router
from dragoman.pipeline.pipeline import Pipeline
from dragoman.server.model_reload import ModelReloader
from dragoman.v1 import translation_pb2 as pb
from load.support.harness import run_server
from support.zoo_builder import add_ensemble, add_model

PAIRS = st.sampled_from(["en-de", "en-fr", "en-fr_CA", "de-fr", "fr-en", "fr-de", "fr_CA-en"])
PAIR_LISTS = st.lists(PAIRS, min_size=1, max_size=3, unique=True)
FRENCH_TARGET_MODELS = {"a": ["en-fr"], "b": ["en-fr", "en-fr_CA"], "c": ["de-fr"]}


class FakeBundle:
    """The attributes of a Bundle that routing reads."""

    def __init__(self, name, pairs):
        self.name = name
        self.members = ()
        tag_pairs = [pair.split("-") for pair in pairs]
        languages = [LanguagePair(source=source, target=target) for source, target in tag_pairs]
        self.manifest = SimpleNamespace(languages=languages, tasks={})
        self.source_tokenizer = SimpleNamespace(encode_task_prefix=lambda text: [])


def create_router(pairs_by_model, routes=None, previous=None):
    """Return a router over fake bundles. Its default model, "base", translates en-de."""
    pairs_by_model = {"base": ["en-de"]} | pairs_by_model
    bundles = {name: FakeBundle(name, pairs) for name, pairs in pairs_by_model.items()}
    registry = SimpleNamespace(names=sorted(bundles), get_bundle=bundles.__getitem__)
    return Router(registry, "base", Settings(routes=routes or {}).routes, previous)


def build_routing_table(router):
    """Return the model's name and pair for each query, over a few languages, that has a route."""
    table = {}
    for source, target in product(["", "en", "de", "fr", "fr-CA"], repeat=2):
        query = TaskQuery(source, target)
        with suppress(InvalidArgument, UnknownModel):
            bundle, task = router.choose_model(query)
            table[query] = bundle.name, str(task)
    return table


@given(st.dictionaries(st.sampled_from("acxz"), PAIR_LISTS, min_size=1), st.booleans())
def test_adding_a_model_never_changes_a_route(added_models, has_configured_route):
    first_name, *later_names = added_models
    models = {first_name: added_models[first_name]}
    routes = {added_models[first_name][0]: first_name} if has_configured_route else {}
    reloaded_router = create_router(models, routes)
    for name in later_names:
        old_reloaded_table = build_routing_table(reloaded_router)
        old_restarted_table = build_routing_table(create_router(models, routes))

        models[name] = added_models[name]
        reloaded_router = create_router(models, routes, previous=reloaded_router)

        assert old_reloaded_table.items() <= build_routing_table(reloaded_router).items()
        # After a restart, a query may become ambiguous, but it never moves to another model.
        restarted_table = build_routing_table(create_router(models, routes))
        for query in old_restarted_table.keys() & restarted_table.keys():
            assert restarted_table[query] == old_restarted_table[query]


@pytest.mark.parametrize(
    ("routes", "query", "expected"),
    [
        ({}, TaskQuery(), ("base", "en-de")),
        ({}, TaskQuery("de"), ("c", "de-fr")),
        ({"en-fr": "a"}, TaskQuery("EN-us", "fr-CA"), ("a", "en-fr")),
        ({"en-fr": "b"}, TaskQuery("en", "fr-CA"), ("b", "en-fr_CA")),
        ({"en-fr": "a", "en-fr_CA": "b"}, TaskQuery("en", "fr-ca"), ("b", "en-fr_CA")),
        ({"en-fr": "a", "en-fr_CA": "b"}, TaskQuery("en", "fr", "Translate"), ("a", "en-fr")),
        ({"en-fr": "a", "*-fr": "c"}, TaskQuery("", "fr-BE"), ("c", "de-fr")),
        ({"en-fr": "a", "*-fr": "c"}, TaskQuery("en", "fr"), ("a", "en-fr")),
    ],
)
def test_router_chooses_the_model_and_pair(routes, query, expected):
    bundle, task = create_router(FRENCH_TARGET_MODELS, routes).choose_model(query)
    assert (bundle.name, str(task)) == expected


def test_route_for_one_pair_does_not_match_a_target_only_query():
    router = create_router(FRENCH_TARGET_MODELS, {"en-fr": "a"})
    with pytest.raises(InvalidArgument, match=r"a, c; name a model or both languages.* \*-fr=a"):
        router.choose_model(TaskQuery(target_language="fr"))


@pytest.mark.parametrize("query", [TaskQuery(), TaskQuery("en"), TaskQuery("", "de")])
def test_route_overrides_the_default_model_for_its_pair(query):
    router = create_router({"a": ["en-de"]}, {"en-de": "a"})
    assert router.choose_model(query).bundle.name == "a"


def test_routes_load_from_a_file_a_variable_and_a_flag(tmp_path, monkeypatch):
    config_path = tmp_path / "server.toml"
    config_path.write_text('[routes]\nen-pt_BR = "a"\n')
    assert Settings.load(config_path).routes == {"en-pt_br": "a"}
    for value in "en-fr=b, summarize=c", '{"en-fr": "b", "summarize": "c"}':
        monkeypatch.setenv("DRAGOMAN_ROUTES", value)
        assert Settings.load(config_path).routes == {"en-fr": "b", "summarize": "c"}
    assert Settings.load(config_path, routes="EN-FR=d").routes == {"en-fr": "d"}


@pytest.mark.parametrize(
    ("routes", "message"),
    [
        ("en-fr", "en-fr needs a model's name"),
        ("en-pt-BR=a", "'en-pt-BR' is neither a pair"),
        ("translate=a", "'translate' is neither"),
        ("*-*=a", "is neither"),
        ("en-fr=a,EN-FR=b", "en-fr is given twice"),
        (["en-fr"], "must be a table"),
        ("en-de=missing", "routes.en-de: unknown model 'missing'"),
        ("en-fr=attention", "routes.en-fr: attention does not support .* it supports en-de"),
        ("summarize=attention", "routes.summarize: attention does not support the task"),
    ],
)
def test_invalid_routes_are_rejected(routes, message):
    with pytest.raises(InvalidArgument, match=message):
        LocalClient(routes=routes)


@pytest.fixture(scope="module")
def ambiguous_zoo(tmp_path_factory):
    """A zoo directory in which two models support en-fr, and two support summarization."""
    directory = tmp_path_factory.mktemp("zoo")
    add_model(directory, "flan", ["en-fr"], ["summarize"])
    add_model(directory, "t5", ["en-fr", "en-ro"], ["summarize"])
    add_model(directory, "unstated", ["und-und"])
    add_ensemble(directory, "both", ["t5", "unstated"])
    return directory


def test_ambiguous_request_is_rejected_with_its_candidates(ambiguous_zoo):
    with LocalClient(zoo=ambiguous_zoo, workers=1) as client:
        with pytest.raises(InvalidArgument, match=r"to 'fr': flan, t5; .*en-fr=flan.*routes"):
            client.translate("Yes.", target_language="fr")
        with pytest.raises(InvalidArgument, match=r"flan, t5; .*summarize=flan"):
            client.score([("Yes.", ["Ja."])], task="summarize")
        assert client.translate("Yes.", target_language="fr", model="t5").model == "t5"
        assert client.translate("Yes.", target_language="ro").model == "t5"
        arms = client.compare(["Yes."], target_language="fr").arms
        assert [arm.response.model for arm in arms] == ["flan", "t5"]


def test_server_logs_lists_and_follows_its_routes(ambiguous_zoo):
    flags = [f"--zoo={ambiguous_zoo}", "--routes=en-fr=both", "--workers=1"]
    with run_server(*flags) as server, Client(server.address) as client:
        assert client.translate("Yes.", target_language="fr").model == "both"
        routes = client.list_models().routes
        log_text = server.log_path.read_text()

    actual = [(route.target_language or route.task, route.model, route.reason) for route in routes]
    assert actual == [
        ("de", "transformer", pb.ROUTE_REASON_DEFAULT_MODEL),
        ("fr", "both", pb.ROUTE_REASON_CONFIGURED),
        ("ro", "t5", pb.ROUTE_REASON_ONLY_CANDIDATE),
        ("summarize", "", pb.ROUTE_REASON_AMBIGUOUS),
    ]
    assert "route en-fr: both (set in routes)" in log_text
    assert "route summarize: requests are rejected" in log_text


def test_commands_accept_and_list_routes(run_cli, ambiguous_zoo):
    flags = ["--zoo", ambiguous_zoo, "--routes", "en-fr=t5"]
    assert "t5 (en-fr" in run_cli("translate", "Yes.", "--to", "fr", *flags).err

    stdout = run_cli("models", *flags).out
    assert "en-fr      t5 (set in routes)" in stdout
    assert "summarize  rejected (ambiguous; set routes to one of flan, t5)" in stdout

    models = map(json.loads, run_cli("models", "--json", *flags).out.splitlines())
    [flan] = [model for model in models if model["name"] == "flan"]
    assert [route["task"] for route in flan["routes"]] == ["summarize"]


class ReloadablePipeline:
    """A server's pipeline and reloader. At first its zoo has only `t5`, for en-fr."""

    def __init__(self, directory, caplog):
        self.zoo_directory = directory / "zoo"
        self.config_path = directory / "server.toml"
        self._caplog = caplog
        add_model(self.zoo_directory, "t5", ["en-fr"])
        self.config_path.write_text("")
        self._pipeline = Pipeline(self._load_settings(), is_server=True)
        self._reloader = ModelReloader(self._pipeline, self._load_settings(), self._load_settings)

    def find_serving_model(self, **languages):
        request = translate_request("Yes.", **languages)
        return handle_request_blocking(self._pipeline, request).model

    def reload(self):
        """Reload the zoo and the settings, and return the routing messages that this logs."""
        self._caplog.clear()
        self._reloader.reload()
        return [message for message in self._caplog.messages if message.startswith("route ")]

    def close(self):
        self._pipeline.close()

    def _load_settings(self):
        return ServerSettings.load(self.config_path, zoo=self.zoo_directory, workers=1)


@pytest.fixture
def pipeline(tmp_path, caplog):
    caplog.set_level(logging.INFO, "dragoman")
    with closing(ReloadablePipeline(tmp_path, caplog)) as pipeline:
        yield pipeline


def test_reload_keeps_the_incumbent_until_a_route_is_set(pipeline):
    add_model(pipeline.zoo_directory, "flan", ["en-fr"])
    [warning] = pipeline.reload()
    assert "route en-fr: t5, only until a restart" in warning
    assert "en-fr=t5" in warning
    assert pipeline.find_serving_model(target_language="fr") == "t5"

    add_model(pipeline.zoo_directory, "t5", ["en-fr"])
    assert pipeline.reload() == []
    assert pipeline.find_serving_model(source_language="en", target_language="fr-CA") == "t5"

    pipeline.config_path.write_text('routes = { en-fr = "flan" }')
    assert pipeline.reload() == ["route en-fr: flan (set in routes)"]
    assert pipeline.find_serving_model(target_language="fr") == "flan"


def test_reload_warns_of_a_contested_target_only_query(pipeline):
    add_model(pipeline.zoo_directory, "opus", ["de-fr"])
    new_route_message, warning = pipeline.reload()
    assert new_route_message == "route de-fr: opus (the only candidate)"
    assert "route *-fr: t5, only until a restart" in warning
    assert pipeline.find_serving_model(target_language="fr") == "t5"

    shutil.rmtree(pipeline.zoo_directory / "opus")
    assert pipeline.reload() == ["route de-fr: removed"]


def test_reload_rejects_an_invalid_route_or_the_removal_of_its_model(pipeline):
    pipeline.config_path.write_text('routes = { en-fr = "attention" }')
    with pytest.raises(DragomanError, match=r"routes\.en-fr: attention does not support"):
        pipeline.reload()
    assert pipeline.find_serving_model(target_language="fr") == "t5"

    pipeline.config_path.write_text('routes = { en-fr = "t5" }')
    pipeline.reload()
    shutil.rmtree(pipeline.zoo_directory / "t5")
    with pytest.raises(DragomanError, match=r"routes\.en-fr: unknown model 't5'"):
        pipeline.reload()
    assert pipeline.find_serving_model(target_language="fr") == "t5"
