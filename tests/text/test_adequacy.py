"""Tests of AdequacyChecker and of the lexicon that it uses."""

import json
from dataclasses import replace
from random import Random

import numpy as np
import pytest

from dragoman.bundle.loader import compute_file_sha256, load_bundle
from dragoman.bundle.manifest import LEXICON_FILENAME, MANIFEST_FILENAME, LanguagePair
from dragoman.bundle.registry import BundleRegistry
from dragoman.client import Greedy
from dragoman.errors import DamagedBundle
from dragoman.export.text_attention import measure_text_attention
from dragoman.runtime.device import DeviceConfig
from dragoman.runtime.model import LoadedModel
from dragoman.text.quality.adequacy import (
    RISK_FLAG_THRESHOLD,
    AdequacyChecker,
    compute_lexical_risk,
)
from dragoman.zoo.training.data.lexicon import estimate_lexicon
from support.helpers import BUILT_IN_MODEL_NAMES, SENTENCES

ENGLISH_GERMAN = LanguagePair(source="en", target="de")
SOURCE = "Strong winds disrupted power supply in dozens of villages, authorities said."
TRANSLATION = "Starke Winde störten laut Behörden die Stromversorgung in Dutzenden Dörfern."
HALLUCINATION = "Die deutsche Regierung hat die deutsche Regierung zum Handeln aufgefordert."


@pytest.mark.parametrize("model", BUILT_IN_MODEL_NAMES)
@pytest.mark.parametrize(
    ("source", "output", "expects_flag"),
    [
        (SOURCE, TRANSLATION, False),
        (SOURCE, HALLUCINATION, True),
        (SOURCE, "Starke Winde störten, so die Behörden.", True),
        ("The dog runs.", "Der Hund rennt, und das Hotel liegt sehr nahe am alten Bahnhof.", True),
        ("Save", "Speichern", False),
        ("Yes.", "Selbstverständlich.", False),
        ("Okonkwo met Przybylski.", "Okonkwo traf Przybylski.", False),
    ],
)
def test_checker_flags_omissions_and_hallucinations(model, source, output, expects_flag):
    checker = AdequacyChecker(BundleRegistry().get_bundle(model), ENGLISH_GERMAN)
    assert (checker.compute_risk(source, output) >= RISK_FLAG_THRESHOLD) == expects_flag


@pytest.mark.parametrize(
    ("output", "coverage", "expects_flag"),
    [
        (TRANSLATION, [0.8] * 16, False),
        (TRANSLATION, [0.8, 0.8, 0.8, 0.05] * 4, False),
        (TRANSLATION, [0.05] * 12 + [0.8] * 4, True),
        (TRANSLATION[:55], [0.8] * 16, False),
        (TRANSLATION[:55], [0.8] * 11 + [0.05] * 5, True),
        (TRANSLATION, [], False),
        (TRANSLATION[:30], [], True),
    ],
)
def test_checker_without_lexicon_uses_coverage_and_length(output, coverage, expects_flag):
    bundle = replace(BundleRegistry().get_bundle("transformer"), lexicon=None)
    checker = AdequacyChecker(bundle, ENGLISH_GERMAN)
    assert (checker.compute_risk(SOURCE, output, coverage) >= RISK_FLAG_THRESHOLD) == expects_flag


@pytest.mark.parametrize(
    ("text_attention", "expects_flag"), [(None, False), (0.3, False), (0.8, True)]
)
def test_checker_flags_text_attention_below_typical(text_attention, expects_flag):
    bundle = BundleRegistry().get_bundle("transformer")
    manifest = bundle.manifest.model_copy(update={"text_attention": text_attention})
    checker = AdequacyChecker(replace(bundle, lexicon=None, manifest=manifest), ENGLISH_GERMAN)
    risk = checker.compute_risk(SOURCE, TRANSLATION, [0.3] * 16, output_token_count=16)
    assert (risk >= RISK_FLAG_THRESHOLD) == expects_flag


def test_measure_text_attention_matches_decoder_trace(local_client):
    bundle = BundleRegistry().get_bundle("transformer")
    outputs = local_client.translate(SENTENCES, raw=True, strategy=Greedy()).translations
    pairs = [(source, output.text) for source, output in zip(SENTENCES, outputs, strict=True)]
    text_attention_fractions = []
    for item in local_client.score(pairs, trace=True).items:
        attention = np.reshape(item.candidates[0].attention, (-1, len(item.source_pieces)))
        # The last row and the last column are those of EOS.
        text_attention_fractions.append(attention[:-1, :-1].sum(axis=1).mean())

    model = LoadedModel.load(bundle, DeviceConfig("cpu", "int8"))
    actual = measure_text_attention(model, SENTENCES)

    assert actual == pytest.approx(np.median(text_attention_fractions), abs=0.02)


def test_estimated_lexicon_separates_translations_from_other_sentences():
    rng = Random(0)
    dictionary = {
        "".join(rng.choices("abcdefgh", k=5)): "".join(rng.choices("stuvwxyz", k=6))
        for _ in range(200)
    }

    def generate_pair():
        words = rng.sample(list(dictionary), 10)
        return " ".join(words), " ".join(dictionary[word] for word in reversed(words))

    lexicon = estimate_lexicon(generate_pair() for _ in range(3000))

    assert lexicon.pair_count == 3000
    # Ten words of 6 letters for ten of 5, with 9 spaces on each side.
    assert lexicon.length_ratio == pytest.approx(69 / 59, abs=1e-3)
    for _ in range(50):
        source, target = generate_pair()
        assert compute_lexical_risk(lexicon, source, target) < RISK_FLAG_THRESHOLD
        assert compute_lexical_risk(lexicon, source, generate_pair()[1]) >= RISK_FLAG_THRESHOLD
        assert (
            compute_lexical_risk(lexicon, source, target[: len(target) // 2]) >= RISK_FLAG_THRESHOLD
        )


def test_lexicon_of_one_pair_has_no_entries_but_checks_length():
    lexicon = estimate_lexicon([("A dog runs.", "Ein Hund rennt.")])
    assert compute_lexical_risk(lexicon, SOURCE, TRANSLATION) < RISK_FLAG_THRESHOLD
    assert compute_lexical_risk(lexicon, SOURCE, "Starke Winde.") >= RISK_FLAG_THRESHOLD


def test_bundles_with_equal_lexicons_share_one_object():
    registry = BundleRegistry()
    assert registry.get_bundle("attention").lexicon is registry.get_bundle("transformer").lexicon


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"format_version": 2}, "format version 2"),
        ({"pair_count": 1, "length_ratio": 1, "source": {}, "target": {}}, "unknown stems"),
    ],
)
def test_load_bundle_rejects_invalid_lexicon(bundle_directory, fields, message):
    lexicon_path = bundle_directory / LEXICON_FILENAME
    lexicon_path.write_text(json.dumps(fields))
    manifest_path = bundle_directory / MANIFEST_FILENAME
    manifest = json.loads(manifest_path.read_text())
    manifest["sha256"][LEXICON_FILENAME] = compute_file_sha256(lexicon_path)
    manifest_path.write_text(json.dumps(manifest))

    with pytest.raises(DamagedBundle, match=f"{LEXICON_FILENAME}.*{message}"):
        load_bundle(bundle_directory)
