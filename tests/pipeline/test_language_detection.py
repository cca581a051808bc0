"""Pass-through, FLAG_WRONG_LANGUAGE and source_language "auto", through real clients."""

from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dragoman.client import Arm, Constraints, FinishReason, Flag, LocalClient, translate_request
from dragoman.config.settings import ServerSettings
from dragoman.errors import InvalidArgument, UnknownModel
from dragoman.pipeline.dispatch import handle_request_blocking
from dragoman.pipeline.pipeline import Pipeline
from load.support.monitoring import get_metric_total
from support.helpers import EXPERIMENT_TOML, write_lines
from support.zoo_builder import add_model

ENGLISH = "A woman in a red coat is reading a book."
GERMAN = "Bitte schließen Sie die Tür."
FRENCH = "Nous vous répondrons dans les plus brefs délais."
SPANISH = "No sabemos cuándo llegará el próximo tren."
RUSSIAN = "Мы скоро свяжемся с вами."  # noqa: RUF001


def translate_text(client, text, **options):
    return client.translate([text], **options).translations[0]


def test_target_language_text_is_unchanged(client):
    translation = translate_text(client, GERMAN)

    assert translation.text == GERMAN
    assert not translation.flags
    assert not translation.segments
    assert translation.finish_reason == FinishReason.FINISH_REASON_NOTHING_TO_TRANSLATE
    assert [segment.detected_language for segment in translation.passed_through] == ["de"]


@settings(max_examples=20)
@given(st.lists(st.sampled_from([ENGLISH, GERMAN, FRENCH, RUSSIAN]), min_size=1, max_size=5))
def test_sentence_result_is_independent_of_its_paragraph(local_client, sentences):
    source = " ".join(sentences)
    separate = [translate_text(local_client, sentence) for sentence in sentences]

    joined = translate_text(local_client, source)

    assert joined.text == " ".join(translation.text for translation in separate)
    assert set(joined.flags) == {flag for translation in separate for flag in translation.flags}
    expected_texts = [sentence for sentence in sentences if sentence in (GERMAN, RUSSIAN)]
    for segment, expected in zip(joined.passed_through, expected_texts, strict=True):
        assert source[segment.source_start : segment.source_end] == expected
        assert joined.text[segment.target_start : segment.target_end] == expected


def test_html_sentence_passes_through_with_its_markup(local_client):
    german_html = "Bitte <b>schließen</b> Sie die T&uuml;r."
    document = f"<p>{ENGLISH} {german_html}</p><pre><code>{RUSSIAN}</code></pre>"

    translation = translate_text(local_client, document, format="html")

    assert f" {german_html}</p>" in translation.text
    assert ENGLISH not in translation.text
    assert Flag.FLAG_WRONG_LANGUAGE not in translation.flags


def test_every_clause_of_a_long_sentence_passes_through(local_client):
    source = "Ich war gestern bei meiner Mutter, die bald Geburtstag hat, " * 20 + "okay."

    translation = translate_text(local_client, source)

    assert translation.text == source
    assert not translation.segments


def test_partial_outputs_include_pass_through_segments(client):
    request = translate_request([f"{GERMAN} {ENGLISH} {GERMAN}", GERMAN])

    *partial_items, final_item = client.stream([request], partial=True)

    for index, translation in enumerate(final_item.response.translations):
        deltas = [item.partial.text for item in partial_items if item.partial.text_index == index]
        assert "".join(deltas) == translation.text
        assert translation.text.startswith(GERMAN)
        assert translation.text.endswith(GERMAN)


@pytest.mark.parametrize("text", [GERMAN, FRENCH])
def test_raw_request_skips_language_identification(local_client, text):
    translation = translate_text(local_client, text, raw=True)

    assert len(translation.segments) == 1
    assert Flag.FLAG_WRONG_LANGUAGE not in translation.flags


def test_phrase_constraint_disables_pass_through(local_client):
    translation = translate_text(local_client, GERMAN, constraints=Constraints(required=["heute"]))

    assert "heute" in translation.text
    assert Flag.FLAG_WRONG_LANGUAGE in translation.flags


@pytest.mark.parametrize("is_brief", [False, True])
def test_third_language_is_flagged(client, is_brief):
    french, russian = client.translate([FRENCH, RUSSIAN], brief=is_brief).translations

    assert Flag.FLAG_WRONG_LANGUAGE in french.segments[0].flags
    assert french.segments[0].detected_language == "fr"
    assert russian.text == RUSSIAN
    assert russian.flags == russian.passed_through[0].flags == [Flag.FLAG_WRONG_LANGUAGE]


@pytest.mark.parametrize("text", ["π", "Łódź", "😀", "https://пример.example/путь"])
def test_symbol_name_or_url_is_not_flagged(local_client, text):
    assert Flag.FLAG_WRONG_LANGUAGE not in translate_text(local_client, text).flags


def test_metrics_count_pass_through_separately_from_flags(server, remote_client):
    expected_increments = {
        "passed_through_sentences_total": 2,
        "wrong_language_sources_total": 1,
        "empty_outputs_total": 0,
        "untranslated_outputs_total": 0,
    }
    previous_totals = {name: get_metric_total(server, name) for name in expected_increments}

    remote_client.translate([GERMAN, GERMAN, RUSSIAN])

    actual_increments = {
        name: get_metric_total(server, name) - total for name, total in previous_totals.items()
    }
    assert actual_increments == expected_increments


def test_translate_command_fails_on_a_wrong_language(run_cli, tmp_path):
    path = write_lines(tmp_path / "input.txt", [GERMAN, RUSSIAN])

    stdout, stderr = run_cli("translate", "-i", path, "--fail-on", "wrong-language", status=3)

    assert stdout == f"{GERMAN}\n{RUSSIAN}\n"
    assert "wrong language: line 2" in stderr


@pytest.fixture(scope="module")
def zoo_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("zoo")
    add_model(directory, "french", ["fr-de"])
    add_model(directory, "unstated", ["und-it"])
    return directory


@pytest.fixture(scope="module")
def multilingual_client(zoo_directory):
    with LocalClient(zoo=zoo_directory, workers=1) as client:
        yield client


@pytest.mark.parametrize(
    ("texts", "expected_model", "expected_detection", "expected_source"),
    [
        ([ENGLISH], "transformer", "en", "en"),
        ([FRENCH], "french", "fr", "fr"),
        ([FRENCH, ENGLISH, FRENCH], "french", "fr", "fr"),
        ([GERMAN], "transformer", "de", "en"),
        (["OK"], "transformer", "", "en"),
        ([], "transformer", "", "en"),
    ],
)
@pytest.mark.parametrize("target", ["de", ""])
def test_auto_chooses_the_language_pair(
    multilingual_client, texts, target, expected_model, expected_detection, expected_source
):
    response = multilingual_client.translate(texts, source_language="Auto", target_language=target)

    assert response.model == expected_model
    assert response.detected_language == expected_detection
    assert response.source_language == expected_source


def test_auto_flags_the_minority_language(multilingual_client):
    response = multilingual_client.translate([FRENCH, ENGLISH, FRENCH], source_language="auto")

    translations = response.translations
    actual = [Flag.FLAG_WRONG_LANGUAGE in translation.flags for translation in translations]
    assert actual == [False, True, False]


def test_auto_rejects_an_unsupported_language(client):
    with pytest.raises(UnknownModel, match=r"detected as 'es'.* read en"):
        client.translate([SPANISH], source_language="auto")
    with pytest.raises(InvalidArgument, match=r"detected as 'es'.* attention does not") as error:
        client.translate([SPANISH], source_language="auto", model="attention")
    assert error.value.field == "source_language"


def test_auto_accepts_any_language_for_a_named_model_with_an_unstated_source(multilingual_client):
    response = multilingual_client.translate([SPANISH], source_language="auto", model="unstated")

    assert response.detected_language == "es"
    assert response.source_language == "und"


def test_auto_applies_to_score(multilingual_client):
    response = multilingual_client.score([(FRENCH, [GERMAN])], source_language="auto")

    assert response.model == "french"
    assert response.detected_language == "fr"


def test_auto_applies_to_compare(multilingual_client):
    response = multilingual_client.compare([FRENCH], source_language="auto")

    assert [arm.response.model for arm in response.arms] == ["french"]
    assert response.detected_language == "fr"
    mismatched_arms = [Arm(model="french"), Arm(model="attention")]
    with pytest.raises(InvalidArgument, match=r"arms\[1\]"):
        multilingual_client.compare([FRENCH], mismatched_arms, source_language="auto")


def test_auto_is_resolved_before_experiment_assignment(zoo_directory, tmp_path):
    config_path = tmp_path / "server.toml"
    config_path.write_text(EXPERIMENT_TOML)
    server_settings = ServerSettings.load(config_path, zoo=zoo_directory, workers=1)

    with closing(Pipeline(server_settings, is_server=True)) as pipeline:
        english, french = (
            handle_request_blocking(pipeline, translate_request(text, source_language="auto"))
            for text in (ENGLISH, FRENCH)
        )

    assert english.assignment.arm == "old"
    assert english.detected_language == "en"
    assert not french.HasField("assignment")
    assert french.model == "french"


def test_commands_detect_one_language_for_the_whole_input(run_cli, zoo_directory, tmp_path):
    path = write_lines(tmp_path / "input.txt", ["", FRENCH, "OK"])
    flags = ["--from", "auto", "--zoo", zoo_directory]

    translate_output = run_cli("translate", "-i", path, *flags)
    score_output = run_cli("score", "--source", path, "--target", path, *flags)
    evaluate_output = run_cli("evaluate", "--source", path, "--reference", path, *flags, status=1)

    assert translate_output.out.count("\n") == 3
    assert "detected language: fr\nfrench (fr-de" in translate_output.err
    assert "french (fr-de" in score_output.err
    assert "--from auto is for translate and score" in evaluate_output.err
