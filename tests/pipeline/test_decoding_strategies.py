"""Every search strategy, constraint and output option on the built-in models, through the API."""

import math
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean

import pytest
from sacrebleu import sentence_chrf

from dragoman.client import Beam, Constraints, Exact, Flag, Greedy, Mbr, Sample
from dragoman.errors import DeadlineExceeded, InvalidArgument
from dragoman.v1 import translation_pb2 as pb
from load.support.monitoring import get_metric_total
from support.helpers import (
    BUILT_IN_MODEL_NAMES,
    DECODING_OPTION_SETS,
    SENTENCES,
    get_first_segment_hypotheses,
)

LONG_SENTENCE = SENTENCES[-1]
MAX_SAFE_JSON_INTEGER = 2**53 - 1


def split_words(text):
    return text.replace(".", " ").replace(",", " ").replace("-", " ").split()


@pytest.mark.parametrize("model", BUILT_IN_MODEL_NAMES)
def test_translations_are_invariant_in_a_batch_of_mixed_strategies(client, model):
    def translate(options):
        response = client.translate(
            SENTENCES[3:9],
            model=model,
            token_scores=True,
            alignment=model != "fixed-vector",
            **options,
        )
        return list(response.translations)

    expected = [translate(options) for options in DECODING_OPTION_SETS]
    with ThreadPoolExecutor(len(DECODING_OPTION_SETS)) as executor:
        actual = list(executor.map(translate, DECODING_OPTION_SETS))

    assert actual == expected


@pytest.mark.parametrize(
    "options",
    [*DECODING_OPTION_SETS, {"strategy": Sample()}, {"strategy": Mbr()}, {"strategy": Exact()}],
)
def test_response_decoding_reproduces_the_response(client, options):
    expected = client.translate(SENTENCES[6], **options)

    actual = client.send(pb.TranslateRequest(texts=[SENTENCES[6]], decoding=expected.decoding))

    assert actual.decoding == expected.decoding
    assert actual.translations == expected.translations


def test_omitted_seed_is_random(client):
    seeds = [client.translate([], strategy=Sample()).decoding.sample.seed for _ in range(3)]
    assert len(set(seeds)) == 3
    assert max(seeds) <= MAX_SAFE_JSON_INTEGER


def test_explicit_zero_overrides_a_sampling_default(client):
    def resolve_decoding(strategy):
        return client.translate([], strategy=strategy).decoding

    sample = resolve_decoding(Sample(seed=0, temperature=0)).sample
    assert sample.HasField("seed")
    assert sample.seed == 0
    assert sample.temperature == 0
    assert resolve_decoding(Mbr()).mbr.sample.epsilon == 0.02
    assert resolve_decoding(Mbr(sample=Sample(epsilon=0))).mbr.sample.epsilon == 0


def test_exact_search_finds_the_empty_output_and_counts_as_analysis_traffic(server, remote_client):
    labels = {"strategy": "exact", "traffic": "study"}
    previous_count = get_metric_total(server, "empty_outputs_total", **labels)

    response = remote_client.translate(
        LONG_SENTENCE, model="fixed-vector", strategy=Exact(), raw=True
    )

    [translation] = response.translations
    assert translation.text == ""
    assert translation.flags == [Flag.FLAG_EMPTY]
    assert translation.segments[0].proved_optimal
    assert get_metric_total(server, "empty_outputs_total", **labels) == previous_count + 1


def test_exact_search_reports_reaching_max_expansions(client):
    response = client.translate(
        "A dog runs.", strategy=Exact(max_expansions=100), min_length=30, max_length=30
    )

    [translation] = response.translations
    [segment] = translation.segments
    assert Flag.FLAG_UNPROVED in translation.flags
    assert segment.HasField("proved_optimal")
    assert not segment.proved_optimal
    assert len(segment.hypotheses[0].token_ids) == 30
    assert not client.translate("Yes.").translations[0].segments[0].HasField("proved_optimal")


def test_exact_search_past_its_deadline_fails(client):
    strategy = Exact(max_expansions=10**6)
    with pytest.raises(DeadlineExceeded):
        client.translate(LONG_SENTENCE, strategy=strategy, min_length=99, timeout=0.3)


@pytest.mark.parametrize(
    ("search_field", "search"),
    [("sample", Sample(seed=1, n=12, epsilon=0.02)), ("beam", Beam(size=12, n_best=12))],
)
def test_mbr_ranks_candidates_by_approximate_mean_chrf(local_client, search_field, search):
    search_response = local_client.translate(LONG_SENTENCE, strategy=search, exact_scores=True)
    candidates = [hypothesis.text for hypothesis in get_first_segment_hypotheses(search_response)]
    mean_chrf_by_text = {
        text: fmean(sentence_chrf(text, [reference]).score for reference in candidates)
        for text in candidates
    }

    strategy = Mbr(**{search_field: search}, n_best=12)
    ranked = get_first_segment_hypotheses(local_client.translate(LONG_SENTENCE, strategy=strategy))

    assert sorted(hypothesis.text for hypothesis in ranked) == sorted(mean_chrf_by_text)
    expected_scores = [mean_chrf_by_text[hypothesis.text] for hypothesis in ranked]
    assert [hypothesis.score for hypothesis in ranked] == pytest.approx(expected_scores, abs=2)
    assert expected_scores[0] > max(expected_scores) - 0.5


@pytest.mark.parametrize("model", BUILT_IN_MODEL_NAMES)
def test_constraints_compose(client, model):
    constraints = Constraints(
        prefix="Heute ",
        required=["Köter", "im Park"],
        banned=["Hund", "ein"],
        no_repeat_ngram_size=2,
    )

    response = client.translate("A dog runs in a park.", model=model, constraints=constraints)

    [translation] = response.translations
    words = split_words(translation.text)
    assert words[0] == "Heute"
    assert "Köter" in words
    assert "im Park" in translation.text
    assert not {"Hund", "ein"} & set(words)
    assert Flag.FLAG_CONSTRAINT_UNMET not in translation.flags


def test_constraint_phrases_match_whole_words(local_client):
    def translate(**constraints):
        response = local_client.translate("Two dogs run.", constraints=Constraints(**constraints))
        return response.translations[0].text

    assert "Hunde" in translate(banned=["Hund", "und"])
    assert "Hund" in split_words(translate(required=["Hund"]))
    assert "😀" in translate(required=["😀"])


@pytest.mark.parametrize("strategy", [Greedy(), Beam()])
def test_banned_word_is_not_evaded_with_a_suffix(local_client, strategy):
    constraints = Constraints(banned=["sagte"])

    unconstrained = local_client.translate(SENTENCES[9])
    constrained = local_client.translate(SENTENCES[9], strategy=strategy, constraints=constraints)

    assert "sagte" in unconstrained.translations[0].text
    assert "sagte" not in constrained.translations[0].text


def test_required_phrases_widen_the_default_beam(local_client):
    constraints = Constraints(required=["Hund"])
    response = local_client.translate([], strategy=Beam(n_best=8), constraints=constraints)
    assert response.decoding.beam.size == 10


def test_unmet_constraint_is_flagged_and_named(client):
    constraints = Constraints(required=["Hund", "Katze", "Haus"])

    response = client.translate("Yes.", constraints=constraints, max_length=2)

    assert Flag.FLAG_CONSTRAINT_UNMET in response.translations[0].flags
    assert get_first_segment_hypotheses(response)[0].unmet_constraints[0].startswith("required[")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strategy": Sample(n=0)}, "decoding.sample.n: must be from 1 to 1000"),
        ({"strategy": Sample(top_p=1.5)}, "top_p: must be from 0 to 1"),
        ({"strategy": Sample(top_k=-1)}, "top_k: must be from 0"),
        ({"strategy": Exact(max_expansions=0)}, "max_expansions: must be from 1 to 1000000"),
        ({"strategy": Mbr(n_best=33)}, r"number of candidates \(32\)"),
        ({"strategy": Beam(groups=3)}, r"divisor of size \(4\)"),
        ({"strategy": Beam(diversity_penalty=1)}, "needs groups"),
        (
            {"strategy": Beam(coverage_penalty=1), "model": "fixed-vector"},
            "decoding.beam.coverage_penalty: .*has no attention",
        ),
        ({"alignment": True, "model": "fixed-vector"}, "fixed-vector has no attention"),
        ({"strategy": Greedy(), "constraints": Constraints(required=["a"])}, "needs a beam"),
        ({"strategy": Mbr(), "constraints": Constraints(required=["a"])}, "needs a beam"),
        ({"strategy": Beam(size=999), "constraints": Constraints(required=["a"])}, "at most 128"),
        ({"strategy": Exact(), "constraints": Constraints(repetition_penalty=2)}, "takes no"),
        (
            {"constraints": Constraints(required=["der Hund"], banned=["Hund"])},
            r"contains banned\[0\]",
        ),
        (
            {"constraints": Constraints(prefix="Der Hund ", banned=["Hund"])},
            "prefix contains banned",
        ),
        ({"constraints": Constraints(prefix="a b c"), "max_length": 2}, "max_length is 2"),
        ({"constraints": Constraints(required=["▁"])}, "not in the model's vocabulary"),
        ({"constraints": Constraints(banned=[""] * 256)}, "banned.0: "),
        ({"constraints": Constraints(banned=[" "])}, "banned.0: must have from 1 to 200"),
        ({"constraints": Constraints(required=["a"] * 17)}, "required: .*at most 16"),
        ({"strategy": Exact(max_expansions=10**6)}, "max_request_expansions"),
        ({"strategy": Sample(n=1000)}, "may have 10 texts with 1000 hypotheses each"),
    ],
)
def test_invalid_or_excessive_decoding_is_rejected(client, options, message):
    # An option that the model does not support is rejected even without texts.
    texts = [] if "model" in options else ["Yes."] * 60
    with pytest.raises(InvalidArgument, match=message):
        client.translate(texts, **options)


@pytest.mark.parametrize(
    ("texts", "options", "expected_field"),
    [
        (["Yes."] * 11, {"strategy": Sample(n=1000)}, "texts"),
        (["Yes. No. " * 100], {"strategy": Sample(n=1000)}, "texts"),
        (["Yes.", "Yes. No."], {"constraints": Constraints(required=["Ja"])}, "texts[1]"),
        ([], {"constraints": Constraints(prefix="a b c"), "max_length": 2}, "decoding.constraints"),
    ],
)
def test_rejection_names_the_invalid_field(client, texts, options, expected_field):
    with pytest.raises(InvalidArgument) as rejection:
        client.translate(texts, **options)
    assert rejection.value.field == expected_field


def test_token_scores_are_opt_in_and_sum_to_the_log_probability(client):
    [plain] = get_first_segment_hypotheses(client.translate(LONG_SENTENCE, exact_scores=True))
    [scored] = get_first_segment_hypotheses(client.translate(LONG_SENTENCE, token_scores=True))

    assert not plain.pieces
    assert not plain.token_log_probabilities
    assert not plain.alignment
    assert "".join(scored.pieces).replace("▁", " ").strip() == plain.text + "</s>"
    assert len(scored.token_log_probabilities) == len(scored.pieces)
    actual_total = math.fsum(scored.token_log_probabilities)
    assert actual_total == pytest.approx(plain.log_probability, rel=1e-5)


@pytest.mark.parametrize("model", ["attention", "transformer", "ensemble"])
def test_alignment_offsets_are_code_points_of_the_original_text(client, model):
    source = "  😀  The woman has a dog and a house."

    response = client.translate(source, model=model, alignment=True)

    [hypothesis] = get_first_segment_hypotheses(response)
    links = hypothesis.alignment
    target_texts = [hypothesis.text[link.target_start : link.target_end] for link in links]
    source_texts = [source[link.source_start : link.source_end] for link in links]
    aligned_pairs = set(zip(target_texts, source_texts, strict=True))
    assert {("Frau", "woman"), ("Hund", "dog"), ("Haus", "house")} <= aligned_pairs
    assert "".join(target_texts) == hypothesis.text.replace(" ", "")
    assert all(text and text == text.strip() for text in source_texts)
    assert all(0 < link.weight <= 1 for link in links)
