"""Sentence-level language identification, without a translation model."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from py3langid.langid import MODEL_FILE, LanguageIdentifier

from dragoman.text.language_id.identifier import load_language_identifier, load_model_arrays
from dragoman.text.language_id.sentence_classifier import (
    ForeignLanguage,
    SentenceLanguageClassifier,
)
from dragoman.text.language_id.source_detection import detect_source_language

ENGLISH_TO_GERMAN = SentenceLanguageClassifier("en", "de")
ENGLISH = "The minister said that prices had risen since March."
GERMAN = "Bitte schließen Sie die Tür."
FRENCH = "Nous vous répondrons dans les plus brefs délais."
ENGLISH_GERMAN_HOMOGRAPHS = (
    "die gift bad hand war was will in so also man fast kind rat hat arm boot art tag"
)
NAMES = [
    "Wolfgang Schäuble",
    "Schloss Neuschwanstein",
    "Müller GmbH & Co. KG",
    "Süddeutsche Zeitung",
    "Bundesministerium für Bildung und Forschung",
    "Ursula von der Leyen",
    "Universität zu Köln",
    "Société Générale",
    "Université de Montréal",
    "Jiří Krejčí",
]
TEMPLATES = [
    *(f"{verb} {{}}" for verb in ("Contact", "Enter", "Find", "Visit", "Welcome to")),
    *(f"{{}} {predicate}" for predicate in ("wins", "died", "resigns", "was here", "Wins Again")),
    "Hi {},",
    "I am {}.",
]


@pytest.mark.parametrize(
    "sentence",
    [
        GERMAN,
        GERMAN.upper(),
        "Wir melden uns bald bei Ihnen.",
        "Wir brauchen Ihre Hilfe.",
        "Datei speichern",
        "Sie arbeitet seit drei Jahren bei der Bank of England und will dort noch lange bleiben.",
    ],
)
def test_target_language_passes_through(sentence):
    expected = ForeignLanguage("de", can_pass_through=True)

    assert ENGLISH_TO_GERMAN.classify_sentence(sentence) == expected


@pytest.mark.parametrize(
    ("sentence", "code"),
    [(FRENCH, "fr"), ("¿Dónde está la estación?", "es"), ("请打开 iPhone 的设置。", "zh")],
)
def test_third_language_is_identified(sentence, code):
    expected = ForeignLanguage(code, can_pass_through=False)

    assert ENGLISH_TO_GERMAN.classify_sentence(sentence) == expected


def test_mixed_sentence_does_not_pass_through():
    sentence = "Select Einstellungen für diese Seite übernehmen"
    expected = ForeignLanguage("de", can_pass_through=False)

    assert ENGLISH_TO_GERMAN.classify_sentence(sentence) == expected


@pytest.mark.parametrize(
    "sentence",
    [
        *map(str.capitalize, ENGLISH_GERMAN_HOMOGRAPHS.split()),
        "Die Hard",
        "Bad hand",
        "Die now!",
        "Gift card",
        "Kindergarten teacher wanted",
        "Schadenfreude is sweet.",
        "Café au lait, please.",
        'He said "Ich bin ein Berliner und stolz darauf".',
    ],
)
def test_short_english_is_not_classified_as_foreign(sentence):
    assert ENGLISH_TO_GERMAN.classify_sentence(sentence) is None


@settings(max_examples=200)
@given(st.sampled_from(TEMPLATES), st.sampled_from(NAMES))
def test_foreign_name_does_not_make_english_foreign(template, name):
    assert ENGLISH_TO_GERMAN.classify_sentence(template.format(name)) is None


@given(st.text())
@example("Ⅷ Ⅸ")
@example("\ud800 der Hund")
def test_classifier_accepts_any_text_and_ignores_unsupported_pairs(text):
    for classifier in (
        SentenceLanguageClassifier("und", "de"),
        SentenceLanguageClassifier("en", "tlh"),
    ):
        assert classifier.classify_sentence(text + GERMAN) is None
        assert classifier.classify_out_of_vocabulary_sentence(text + "Привет мир") is None
    language = ENGLISH_TO_GERMAN.classify_sentence(text)
    assert language is None or language.code != "en"


@pytest.mark.parametrize(
    ("source", "target", "sentence", "expected"),
    [
        ("de", "en", ENGLISH, ForeignLanguage("en", can_pass_through=True)),
        ("de", "en", GERMAN, None),
        ("zh_Hans", "en_GB", ENGLISH, ForeignLanguage("en", can_pass_through=True)),
        ("zh", "en", "你好，他来了。", None),  # noqa: RUF001
        (
            "en",
            "nb",
            "Jeg vet ikke hva jeg skal gjøre i morgen.",
            ForeignLanguage("no", can_pass_through=True),
        ),
        ("pt", "pt_BR", "Não sei o que vou fazer amanhã.", None),
        ("hr", "sr", "Не знам шта ћу сутра да радим.", None),  # noqa: RUF001
    ],
)
def test_classifier_handles_other_language_pairs(source, target, sentence, expected):
    assert SentenceLanguageClassifier(source, target).classify_sentence(sentence) == expected


def test_chinese_with_an_english_phrase_does_not_pass_through():
    sentence = "请打开 the settings page for all of your connected devices"
    language = SentenceLanguageClassifier("zh", "en").classify_sentence(sentence)
    assert language is None or not language.can_pass_through


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        ([ENGLISH], "en"),
        ([FRENCH, "Yes.", FRENCH, ENGLISH], "fr"),
        ([f"{GERMAN} {GERMAN} {GERMAN} {FRENCH}"], "fr"),
        ([GERMAN], "de"),
        (["OK"], None),
        (["Jiří Krejčí"], None),
        (["", "12 34", "https://example.com/le/chemin/de/la/page"], None),
    ],
)
def test_source_detection_selects_majority_language(texts, expected):
    actual = detect_source_language(texts, is_html=False, source_codes={"en"}, target_code="de")

    assert actual == expected


def test_source_detection_ignores_markup():
    page = f'<script>// {ENGLISH * 5}</script><p title="{ENGLISH}">{FRENCH}</p>'
    source_codes = {"en", "fr"}
    actual = detect_source_language(
        [page], is_html=True, source_codes=source_codes, target_code="de"
    )

    assert actual == "fr"


def test_memory_mapped_model_matches_the_library():
    reference = LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
    for text in ENGLISH, GERMAN, "他来了。", "":
        assert load_language_identifier().rank(text) == reference.rank(text)


def test_truncated_or_unwritable_cache_is_tolerated(tmp_path):
    expected = np.array(load_model_arrays(tmp_path)["priors"])
    [path] = tmp_path.glob("*/priors.npy")
    size = path.stat().st_size
    path.write_bytes(path.read_bytes()[: size // 2])

    assert np.array_equal(load_model_arrays(tmp_path)["priors"], expected)
    assert path.stat().st_size == size
    assert np.array_equal(load_model_arrays(path / "not-a-directory")["priors"], expected)
