"""The approximate shortlist: its accuracy against the full softmax, and which requests use it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dragoman.bundle.manifest import SHORTLIST_PROJECTION_FILENAME
from dragoman.bundle.registry import BundleRegistry
from dragoman.client import Beam, Candidate, Constraints, Greedy, LocalClient, Mbr, Sample
from dragoman.jit.simd import MASKED_LOGIT
from dragoman.runtime.cpu.graph_capture import EagerDispatcher
from dragoman.runtime.cpu.kernels.shortlist import (
    compute_approximate_shortlist,
    compute_min_candidate_count,
)
from support.helpers import SENTENCES

EOS_ID = 3
LOG_PROBABILITY_TOLERANCE = 0.04  # Per token. It is the error bound of `approximate_exp`.


@given(st.integers(0, 2**32), st.integers(300, 3000), st.sampled_from([0, 1, 4]))
def test_shortlist_from_exact_logits_is_the_top_of_the_softmax(
    seed, vocabulary_size, feature_scale
):
    rng = np.random.default_rng(seed)
    row_count = 3
    weight_scale = 1e-3
    weights = rng.integers(-127, 128, (vocabulary_size, 20)).astype(np.int8)
    features = feature_scale * rng.integers(-9, 10, (row_count, 20))
    accumulator = (features @ weights.T).astype(np.int32)
    scales = np.full(vocabulary_size, weight_scale, np.float32)
    zeros = np.zeros_like(scales)
    eos_mask = zeros.copy()
    eos_mask[EOS_ID] = MASKED_LOGIT

    scores, tokens = compute_approximate_shortlist(
        EagerDispatcher(),
        accumulator=accumulator,
        row_quantization=np.tile(np.float32([0, 1]), (row_count, 1)),
        column_parameters=np.stack([scales, zeros, eos_mask]),
        features=features.astype(np.float32),
        weights=weights,
        scales_and_biases=np.stack([scales, zeros], axis=1),
        eos_id=EOS_ID,
    )

    logits = accumulator * weight_scale
    log_probabilities = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    for row_scores, row_tokens, expected in zip(scores, tokens, log_probabilities, strict=True):
        shortlist = row_tokens[row_scores > -np.inf]
        assert shortlist[0] == EOS_ID
        assert len(set(shortlist)) == len(shortlist) > compute_min_candidate_count(vocabulary_size)
        actual = row_scores[: len(shortlist)]
        np.testing.assert_allclose(actual, expected[shortlist], atol=LOG_PROBABILITY_TOLERANCE)
        assert expected[shortlist[1:]].min() >= np.delete(expected, shortlist).max() - 1e-4


@pytest.mark.parametrize("model", ["attention", "transformer"])
def test_approximate_score_is_close_to_the_exact_score(local_client, model):
    response = local_client.translate(SENTENCES, model=model)
    hypotheses = [translation.segments[0].hypotheses[0] for translation in response.translations]
    candidates = [Candidate(token_ids=hypothesis.token_ids) for hypothesis in hypotheses]
    items = local_client.score(zip(SENTENCES, candidates, strict=True), model=model).items

    assert response.approximate_scores
    assert all(translation.approximate_scores for translation in response.translations)
    for hypothesis, item in zip(hypotheses, items, strict=True):
        error = hypothesis.log_probability - item.candidates[0].log_probability
        assert 0 < abs(error) < LOG_PROBABILITY_TOLERANCE * (len(hypothesis.token_ids) + 1)


@pytest.mark.parametrize(
    ("options", "uses_shortlist"),
    [
        ({"strategy": Greedy()}, True),
        ({"strategy": Beam(size=16, n_best=16)}, True),
        ({"strategy": Beam(size=17)}, False),
        ({"strategy": Beam(length_penalty=0)}, False),
        ({"strategy": Beam(groups=2)}, False),
        ({"strategy": Beam(coverage_penalty=0.1)}, False),
        ({"strategy": Sample()}, False),
        ({"strategy": Mbr(beam=Beam(size=4))}, False),
        ({"constraints": Constraints(banned=["der"])}, False),
        ({"constraints": Constraints(no_repeat_ngram_size=3, repetition_penalty=2)}, True),
        ({"constraints": Constraints(no_repeat_ngram_size=2)}, False),
        ({"constraints": Constraints(repetition_penalty=2.5)}, False),
        ({"exact_scores": True}, False),
        ({"token_scores": True}, False),
        ({"alignment": True}, False),
        ({"model": "ensemble"}, False),
        ({"model": "fixed-vector"}, False),
    ],
)
def test_request_options_determine_shortlist_use(client, options, uses_shortlist):
    response = client.translate("A dog runs.", **options)

    assert response.approximate_scores == uses_shortlist
    assert response.translations[0].approximate_scores == uses_shortlist


def test_float32_never_uses_the_approximate_shortlist():
    with LocalClient(precision="float32", workers=1) as client:
        assert not client.translate("A dog runs.").approximate_scores


@pytest.mark.parametrize("length", [1, 30])
def test_length_limits_hold_with_the_shortlist(local_client, length):
    response = local_client.translate(SENTENCES[5], min_length=length, max_length=length)

    assert response.approximate_scores
    assert len(response.translations[0].segments[0].hypotheses[0].token_ids) == length


@pytest.mark.parametrize(
    "constraints",
    [Constraints(no_repeat_ngram_size=3, repetition_penalty=penalty) for penalty in (1, 2)],
)
def test_repetition_constraints_give_the_same_text_with_the_shortlist(local_client, constraints):
    def translate(**options):
        source = "The old dog sees the old dog, and the old dog sees the old cat."
        [translation] = local_client.translate(
            source, strategy=Greedy(), raw=True, **options
        ).translations
        return translation

    actual = translate(constraints=constraints)

    assert actual.approximate_scores
    assert actual.text == translate(constraints=constraints, exact_scores=True).text
    assert actual.text != translate().text


def test_export_fits_the_shortlist_to_a_sample(local_client, tmp_path, run_cli):
    sample_path = tmp_path / "sample.txt"
    lines = [f"{first} {second}" for first in SENTENCES for second in SENTENCES]
    sample_path.write_text("\n".join(lines), encoding="utf-16")
    zoo = tmp_path / "zoo"

    run_cli("export", "transformer", "--name=fitted", "--zoo", zoo, "--sample", sample_path)

    fitted_hashes = BundleRegistry(zoo).get_bundle("fitted").manifest.sha256
    built_in_hashes = BundleRegistry().get_bundle("transformer").manifest.sha256
    assert (
        fitted_hashes[SHORTLIST_PROJECTION_FILENAME]
        != built_in_hashes[SHORTLIST_PROJECTION_FILENAME]
    )
    with LocalClient(zoo=zoo, workers=1) as client:
        [actual] = client.translate(SENTENCES[9], model="fitted").translations
    [expected] = local_client.translate(SENTENCES[9], exact_scores=True).translations
    assert actual.approximate_scores
    assert actual.text == expected.text


def test_export_rejects_a_sample_with_too_few_distinct_sentences(tmp_path, run_cli):
    sample_path = tmp_path / "sample.txt"
    sample_path.write_text("Yes.\n\n" * 200)

    output = run_cli("export", "transformer", "--zoo", tmp_path, "--sample", sample_path, status=1)

    assert "has 1 distinct sentences, and needs 100" in output.err
