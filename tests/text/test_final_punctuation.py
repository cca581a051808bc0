"""Tests of the repair of a translation's final punctuation."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dragoman.decoding.params import DecodingParams
from dragoman.decoding.results import Hypothesis
from dragoman.text.postprocess.postprocessor import Postprocessor
from dragoman.text.tokenization import detokenize_hypothesis
from support.stub_translator import (
    load_transformer,
    postprocess_output,
    preprocess_text,
    translate_with_stub,
)

ENDINGS = st.sampled_from(["", ".", ",", ";", ":", "!", "?", "?!", "...", "…"])


@settings(max_examples=150)
@given(ENDINGS, ENDINGS.filter(lambda ending: ending != "…"))
def test_final_punctuation_matches_source(source_ending, output_ending):
    actual = translate_with_stub(f"The dog runs{source_ending}", f"Der Hund rennt{output_ending}")

    assert actual == f"Der Hund rennt{source_ending}"


@pytest.mark.parametrize(
    ("languages", "text", "output", "expected"),
    [
        ("en-de", "Apples and so on", "Äpfel usw.", "Äpfel usw."),
        ("en-de", "Apples and so on,", "Äpfel usw.", "Äpfel usw.,"),
        ("en-de", "Apples and so on.", "Äpfel usw.", "Äpfel usw."),
        ("en-de", "Apples etc.,", "Äpfel und mehr.", "Äpfel und mehr,"),
        ("en-de", "Due on the 3rd", "Fällig am 3.", "Fällig am 3."),
        ("en-de", "Go to page 3", "Gehe zu Seite 3.", "Gehe zu Seite 3"),
        ("en-de", "Made in the U.S.", "Aus den USA", "Aus den USA"),
        ("en-de", 'He said "go."', "Er sagte „geh“.", "Er sagte „geh“."),
        ("en-de", 'He said "go."', "Er sagte „geh“", "Er sagte „geh.“"),
        ("en-de", 'Press "Go"', "Drücke „Los“.", "Drücke „Los“"),
        ("en-de", "Size (large):", "Größe (groß).", "Größe (groß):"),
        ("en-de", "Hello {name}", "Hallo <x0>!", "Hallo {name}"),
        ("en-de", "<b>Not found</b>", "Nicht gefunden.", "<b>Nicht gefunden</b>"),
        ("en-fr", "Why?", "Pourquoi ?", "Pourquoi ?"),
        ("en-fr", "The name", "Le nom :", "Le nom"),
        ("en-es", "where is it", "¿Dónde está?", "¿Dónde está?"),
        ("en-zh", "He came.", "他来了。", "他来了。"),
        ("en-zh", "He came,", "他来了。", "他来了\uff0c"),
        ("en-zh", "He came", "他来了。", "他来了"),
        ("en-el", "Why?", "Γιατί;", "Γιατί;"),
        ("en-th", "He came.", "เขามา", "เขามา"),
    ],
)
def test_final_punctuation_follows_target_conventions(languages, text, output, expected):
    assert translate_with_stub(text, output, languages=languages) == expected


@pytest.mark.parametrize(
    ("decoding", "is_truncated"),
    [(DecodingParams(), True), (DecodingParams(constraints={"required": ["rennt,"]}), False)],
)
def test_truncated_or_constrained_output_keeps_final_punctuation(decoding, is_truncated):
    bundle, task = load_transformer()
    [segment] = preprocess_text("The dog runs.")
    tokens = bundle.tokenizer.encode("Der Hund rennt,")[:-1]
    hypothesis = Hypothesis(tokens, log_probability=-1, score=-1, is_truncated=is_truncated)
    output = detokenize_hypothesis(hypothesis, segment.text, bundle)

    result = Postprocessor(bundle, task, decoding).postprocess_output(output, segment, {})

    assert result.output.text == "Der Hund rennt,"


@settings(max_examples=300)
@given(
    st.sampled_from(["Yes or no", "Yes or no?", "Say “yes.”", "OK", r"Say yes. Don\'t go."]),
    st.lists(st.sampled_from(["Ja", "Ok", " nein", " usw", *".,!?:\"“)' "]), max_size=8),
)
def test_stable_prefix_survives_final_punctuation_repair(text, fragments):
    bundle, task = load_transformer()
    segment = preprocess_text(text)[0]
    output = "".join(fragments)
    tokens = bundle.tokenizer.encode(output)[:-1]
    postprocessor = Postprocessor(bundle, task, DecodingParams())
    final_text = postprocess_output(segment, output)

    for token_count in range(len(tokens) + 1):
        prefix = postprocessor.compute_stable_prefix(tokens[:token_count], segment)
        assert final_text.startswith(prefix)
