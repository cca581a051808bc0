"""Tests of the checks that set quality flags."""

import pytest

from dragoman.bundle.registry import BundleRegistry
from dragoman.decoding.results import DecodeResult, Hypothesis
from dragoman.text.quality.flags import QualityFlag, compute_output_flags, compute_translation_flags


@pytest.mark.parametrize(
    ("source", "output", "is_repeated"),
    [
        ("A dog runs.", "Ein Hund rennt.", False),
        ("A dog runs.", "Ein Hund Hund rennt.", False),
        ("A dog runs.", "Ein Hund Hund Hund rennt.", True),
        ("He came.", "Er kam und ging und ging und ging.", True),
        ("No, no, no, no.", "Nein, nein, nein, nein.", False),
        ("Yes.", "Ja" + "." * 60, True),
        ("A million...", "1000000...", False),
    ],
)
def test_output_flags_report_repetition_absent_from_source(source, output, is_repeated):
    bundle = BundleRegistry().get_bundle("transformer")
    source_tokens = bundle.tokenizer.encode(source)
    output_tokens = bundle.tokenizer.encode(output)[:-1]
    hypothesis = Hypothesis(output_tokens, log_probability=-1, score=-1, is_truncated=False)

    actual = compute_output_flags(bundle, source_tokens, DecodeResult([hypothesis]), output)

    assert actual == ({QualityFlag.REPEATED} if is_repeated else set())


@pytest.mark.parametrize(
    ("source", "output", "expected"),
    [
        ("Yes.", "Selbstverständlich.", []),
        ("The old dog runs home, and the cat sleeps.", "Der Hund rennt.", [QualityFlag.TOO_SHORT]),
        ("Soup", "Die Suppe ist ein gutes Essen.", [QualityFlag.TOO_LONG]),
        ("The old dog runs home, and the cat sleeps.", "老狗跑回家，猫在睡觉。", []),  # noqa: RUF001
        ("The old dog runs home.", "Der old dog runs home.", [QualityFlag.UNTRANSLATED]),
        ("Anna Lee met Tom Hill.", "Anna Lee traf Tom Hill.", []),
    ],
)
def test_translation_flags_report_wrong_length_and_copying(source, output, expected):
    assert list(compute_translation_flags(source, output)) == expected
