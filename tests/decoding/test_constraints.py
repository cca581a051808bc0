"""Constraints, compared with reference definitions, on a vocabulary with many tokenizations."""

import re

import numpy as np
import pytest
from hypothesis import assume, given, reject
from hypothesis import strategies as st

from dragoman.bundle.registry import BundleRegistry
from dragoman.decoding.constraints.constraint_processor import ConstraintProcessor
from dragoman.decoding.params import ConstraintParams, SamplingParams
from dragoman.errors import InvalidArgument
from support.fake_model import EOS_ID, FakeModel, decode_hypotheses, run_job

SOURCES = st.lists(st.integers(4, 6), min_size=1, max_size=3)
PHRASE_LISTS = st.lists(st.sampled_from(["a", "b", "ab", "a b", "b.", "ab.a", "."]), max_size=2)
CONSTRAINTS = st.fixed_dictionaries(
    {
        "prefix": st.sampled_from(["", "", "a", "b ", "ab."]),
        "banned": PHRASE_LISTS,
        "no_repeat_ngram_size": st.integers(0, 3),
    }
)
SEARCH_STRATEGIES = [
    {"greedy": {}},
    {"beam": {"size": 4, "n_best": 4}},
    {"beam": {"size": 4, "groups": 2}},
    {"sample": {"seed": 0, "n": 8, "temperature": 3}},
    {"exact": {}},
    {"mbr": {"sample": {"seed": 0, "n": 8}}},
]


def delimit_words(text):
    return "".join(f"<{part}>" for part in re.findall(r"\w+|\W", text))


def contains_phrase(text, phrase):
    return delimit_words(phrase) in delimit_words(text)


def satisfies_constraints(model, tokens, prefix="", required=(), banned=(), no_repeat_ngram_size=0):
    text = model.tokenizer.decode(tokens)
    shifted_tokens = [tokens[offset:] for offset in range(no_repeat_ngram_size)]
    ngrams = list(zip(*shifted_tokens, strict=False))
    return (
        (text + " ").startswith(prefix)
        and all(contains_phrase(text, phrase) for phrase in required)
        and not any(contains_phrase(text, phrase) for phrase in banned)
        and len(set(ngrams)) == len(ngrams)
    )


def create_valid_job(model, source, **params):
    """Create a job, or discard the Hypothesis example if its constraints are rejected."""
    try:
        return model.create_job([source], **params)
    except InvalidArgument:
        reject()


@given(SOURCES, CONSTRAINTS, PHRASE_LISTS)
def test_exact_search_finds_best_output_that_satisfies_constraints(
    engine, source, constraints, required
):
    model = FakeModel(8)
    constraints = constraints | {"required": required}
    prefix_tokens = model.tokenizer.encode(constraints["prefix"])[:-1]

    def starts_with_prefix(tokens):
        if tokens[: len(prefix_tokens)] != prefix_tokens:
            return False
        if not constraints["prefix"].endswith(" "):
            return True
        next_piece = model.tokenizer.convert_ids_to_pieces([*tokens, EOS_ID])[len(prefix_tokens)]
        return next_piece.startswith(("▁", "</s>"))

    allowed_outputs = [
        tokens
        for tokens in model.enumerate_outputs(len(prefix_tokens), 4)
        if starts_with_prefix(tokens) and satisfies_constraints(model, tokens, **constraints)
    ]
    assume(allowed_outputs)
    job = create_valid_job(model, source, exact={}, constraints=constraints, max_length=4)

    [result] = run_job(engine, job)

    expected = max(
        allowed_outputs, key=lambda tokens: model.compute_log_probability(source, tokens)
    )
    assert result.hypotheses[0].tokens == expected
    assert result.is_proved_optimal


@pytest.mark.parametrize("strategy", SEARCH_STRATEGIES)
@given(SOURCES, CONSTRAINTS, st.integers(3, 12), st.booleans())
def test_constraints_are_satisfied_or_reported_as_unmet(
    engine, strategy, source, constraints, max_length, is_fixed_length
):
    model = FakeModel(8)
    min_length = max_length if is_fixed_length else 1
    lengths = {"min_length": min_length, "max_length": max_length}
    job = create_valid_job(model, source, constraints=constraints, **strategy, **lengths)

    [hypotheses] = decode_hypotheses(engine, job)

    for hypothesis in hypotheses:
        tokens = hypothesis.tokens
        is_satisfied = satisfies_constraints(model, tokens, **constraints)
        assert is_satisfied == (not hypothesis.unmet_constraints)
        assert hypothesis.log_probability == model.compute_log_probability(source, tokens)
        assert min_length <= len(tokens) <= max_length


@pytest.mark.parametrize("strategy", SEARCH_STRATEGIES)
@given(SOURCES, PHRASE_LISTS)
def test_banned_phrases_are_avoided_if_alternatives_exist(engine, strategy, source, banned):
    model = FakeModel(12)
    job = create_valid_job(model, source, constraints={"banned": banned}, **strategy)

    [hypotheses] = decode_hypotheses(engine, job)

    for hypothesis in hypotheses:
        assert satisfies_constraints(model, hypothesis.tokens, banned=banned)


@given(SOURCES, PHRASE_LISTS, st.integers(1, 12))
def test_required_phrases_are_generated_at_any_beam_size(engine, source, required, size):
    model = FakeModel(12)
    beam = {"size": size, "n_best": size}
    constraints = {"required": required}
    job = create_valid_job(model, source, beam=beam, constraints=constraints, max_length=14)

    [hypotheses] = decode_hypotheses(engine, job)

    for hypothesis in hypotheses:
        assert satisfies_constraints(model, hypothesis.tokens, required=required)


def test_unsatisfiable_constraints_are_reported_by_name(engine):
    constraints = {"prefix": "a a", "required": ["b", "ab"], "no_repeat_ngram_size": 1}
    job = FakeModel(8).create_job([[4]], constraints=constraints, max_length=2)

    [[hypothesis]] = decode_hypotheses(engine, job)

    assert hypothesis.unmet_constraints == ["required[0]", "required[1]", "no_repeat_ngram_size"]


def test_constraint_processor_rejects_required_phrase_that_contains_banned_one():
    constraints = ConstraintParams(required=["a b"], banned=["ab", "b"])

    with pytest.raises(InvalidArgument) as error_info:
        ConstraintProcessor(constraints, FakeModel(8).tokenizer, SamplingParams())

    assert error_info.value.field == "decoding.constraints"
    assert error_info.value.description == "required[0] contains banned[1]"


@given(SOURCES, st.floats(1, 5))
def test_repetition_penalty_multiplies_scores_of_previous_tokens(engine, source, penalty):
    model = FakeModel(6)
    length = 8
    expected = []
    for _ in range(length):
        scores = model.compute_next_log_probabilities(source, expected).copy()
        scores[expected] *= penalty
        expected.append(max(model.word_ids, key=scores.__getitem__))
    job = create_valid_job(
        model,
        source,
        greedy={},
        min_length=length,
        max_length=length,
        constraints={"repetition_penalty": penalty},
    )

    [[hypothesis]] = decode_hypotheses(engine, job)

    assert EOS_ID not in expected
    assert hypothesis.tokens == expected
    assert hypothesis.log_probability == model.compute_log_probability(source, expected)


def test_blank_output_is_allowed_only_without_length_penalty(engine):
    model = FakeModel(8)

    def decode_outputs(**beam_params):
        beam = {"size": 999, "n_best": 999, **beam_params}
        [hypotheses] = decode_hypotheses(engine, model.create_job([[4]], beam=beam, max_length=3))
        return [hypothesis.tokens for hypothesis in hypotheses]

    outputs_below_limit = [tokens for tokens in decode_outputs() if len(tokens) < 3]
    assert all(model.tokenizer.decode(tokens).strip() for tokens in outputs_below_limit)
    assert [] in decode_outputs(length_penalty=0)


def test_constraint_processor_masks_last_byte_of_banned_character():
    tokenizer = BundleRegistry().get_bundle("transformer").tokenizer
    processor = ConstraintProcessor(ConstraintParams(banned=["😀"]), tokenizer, SamplingParams())
    *tokens, last_byte_token, _ = tokenizer.encode("Ja 😀")
    scores = np.zeros(tokenizer.vocabulary.size, np.float32)

    processor.apply_text_constraints(tokens, scores)

    assert np.flatnonzero(scores).tolist() == [last_byte_token]
