"""End-to-end tests of preprocessing and postprocessing, through a client and a real model."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dragoman.client import Beam, Constraints, Flag, Greedy, translate_request
from dragoman.errors import InvalidArgument
from load.support.monitoring import get_metric_total
from support.helpers import BASE_MODEL_NAMES, SENTENCES

PARAGRAPH = "  A dog runs. Write to <b>jo@example.org</b> today!\n- The shop closes at six."


def test_paragraph_is_translated_as_independent_segments(client):
    response = client.translate(PARAGRAPH, strategy=Beam(n_best=2))
    [paragraph] = response.translations
    sources = [
        PARAGRAPH[segment.source_start : segment.source_end] for segment in paragraph.segments
    ]
    sentences = client.translate(sources).translations

    assert response.HasField("raw")
    assert not response.raw
    assert len(sources) == 3
    assert paragraph.text == "  {} {}\n- {}".format(*(sentence.text for sentence in sentences))
    expected_log_probability = sum(sentence.log_probability for sentence in sentences)
    assert paragraph.log_probability == pytest.approx(expected_log_probability)
    for segment in paragraph.segments:
        target_text = paragraph.text[segment.target_start : segment.target_end]
        assert target_text == segment.hypotheses[0].text
    assert paragraph.segments[1].model_source == "Write to <x0> today!"
    for hypothesis in paragraph.segments[1].hypotheses:
        assert "<b>jo@example.org</b>" in hypothesis.text
        assert "<x0>" in hypothesis.model_text
        assert not hypothesis.alignment


def test_raw_request_skips_segmentation_and_truecasing(local_client):
    response = local_client.translate("  A DOG RUNS. It rains.", raw=True)

    assert response.raw
    assert len(response.translations[0].segments) == 1
    assert "Hund" not in response.translations[0].text


def test_alignment_offsets_refer_to_request_text(local_client):
    text = "Yes. The \ufb01sh of {owner} is <b>old</b>."

    [translation] = local_client.translate(text, alignment=True).translations

    [hypothesis] = translation.segments[1].hypotheses
    aligned_pairs = {
        (
            text[link.source_start : link.source_end],
            hypothesis.text[link.target_start : link.target_end],
        )
        for link in hypothesis.alignment
    }
    assert {("{owner}", "{owner}"), ("old", "alt")} <= aligned_pairs


@pytest.mark.parametrize("model", BASE_MODEL_NAMES)
def test_tags_are_projected_onto_translated_words(local_client, model):
    html = '<p id="a">I have seen <a href="/x?a&amp;b">the dog</a> today.</p>'

    [translation] = local_client.translate(html, model=model, format="html").translations

    assert translation.text.startswith('<p id="a">')
    assert '<a href="/x?a&amp;b">den Hund</a>' in translation.text


def test_glossary_applies_to_greedy_and_beam_search(client):
    glossary = {"dog": "Köter", "Red Apple": None}
    for strategy in Greedy(), Beam():
        response = client.translate(
            "The dog likes Red Apple.", strategy=strategy, glossary=glossary
        )

        assert "Köter" in response.translations[0].text
        assert "Red Apple" in response.translations[0].text


def test_prefix_applies_to_first_segment_and_may_contain_protected_span(local_client):
    constraints = Constraints(prefix="{name} soll")

    response = local_client.translate("- Ask {name} now. It rains.", constraints=constraints)

    assert response.translations[0].text.startswith("- {name} soll")
    assert response.translations[0].text.count("{name}") == 1


def test_required_phrases_are_rejected_for_multiple_segments(local_client):
    with pytest.raises(InvalidArgument, match="2 segments") as exc_info:
        local_client.translate("It rains. We go.", constraints=Constraints(required=["wir"]))

    assert exc_info.value.field == "texts[0]"


def test_partial_texts_concatenate_to_final_translation(client):
    text = " ".join(SENTENCES[::-1]) + "\n" + PARAGRAPH
    request = translate_request(text, strategy=Greedy())

    *partial_responses, final_response = client.stream([request], partial=True)

    actual = "".join(response.partial.text for response in partial_responses)
    assert actual == final_response.response.translations[0].text
    assert len(partial_responses) > 1


def test_flags_describe_output_before_repair(remote_client, server):
    initial_repair_count = get_metric_total(server, "repaired_spans_total")
    text = "Yes. We wrote a long letter to {name}."

    [translation] = remote_client.translate(text, max_length=2, brief=True).translations

    [segment] = translation.segments
    assert "{name}" in translation.text
    assert set(segment.flags) == {
        Flag.FLAG_CUT_OFF,
        Flag.FLAG_TOO_SHORT,
        Flag.FLAG_SPAN_REPAIRED,
        Flag.FLAG_LOW_COVERAGE,
    }
    assert segment.source_start == len("Yes. ")
    assert not segment.hypotheses
    assert get_metric_total(server, "repaired_spans_total") == initial_repair_count + 1


def test_oversized_response_is_made_compact(remote_client):
    url = "https://example.org/" + "a" * 1_200_000

    response = remote_client.translate([f"See {url} now."] * 2)

    assert response.brief
    assert [translation.text.count(url) for translation in response.translations] == [1, 1]


def test_request_with_too_many_hypotheses_is_rejected(local_client):
    # At 1000 hypotheses each, the limit is 100 sentences.
    with pytest.raises(InvalidArgument, match=r"\b100 sentences") as exc_info:
        local_client.translate("Go home. " * 101, strategy=Beam(size=1000, n_best=1000))

    assert exc_info.value.field == "texts"
    assert "1000 hypotheses" in exc_info.value.description


@given(st.text(st.characters(exclude_categories=["Cs"])))
def test_translation_preserves_line_count(local_client, text):
    response = local_client.translate(f"A dog {text}", strategy=Greedy(), max_length=9)

    [translation] = response.translations
    # The appended period makes `splitlines` count a trailing line break.
    assert len(f"{translation.text}.".splitlines()) == len(f"{text}.".splitlines())
