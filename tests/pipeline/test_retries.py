"""The retry pass for segments that fail a quality check. Most tests script the model's outputs."""

import asyncio
from contextlib import closing
from unittest.mock import patch

import pytest

from dragoman.client import Beam, Constraints, Exact, Greedy, Sample, translate_request
from dragoman.config.settings import Settings
from dragoman.decoding.results import DecodeResult, Hypothesis
from dragoman.pipeline.execution import MIN_POLLED_SEQUENCES, BlockingRunner
from dragoman.pipeline.pipeline import Pipeline
from dragoman.pipeline.translate.decode_requests import OutputOptions
from dragoman.pipeline.translate.handler import DEFAULT_OPTIONS, preprocess_request
from dragoman.pipeline.translate.retries import RetryPolicy
from dragoman.v1 import translation_pb2 as pb
from load.support.monitoring import get_metric_total

SOURCE = "Strong winds damaged the power lines, and dozens of villages had no water."
TRANSLATION = (
    "Starke Winde beschädigten die Stromleitungen, und Dutzende Dörfer hatten kein Wasser."
)
HALLUCINATION = "Die deutsche Regierung hat sich gestern sehr über das Hotel am Bahnhof gefreut."
CLAUSE_SCRIPT = {
    "Strong winds damaged the power lines": ["Starke Winde beschädigten die Stromleitungen"],
    "and dozens of villages had no water.": ["Und Dutzende Dörfer hatten kein Wasser."],
}
# `fixed-vector` cannot encode so many numbers in its one vector.
RETRIED_TEXTS = [
    f"In {1900 + index}, the farm sold {3718 + 91 * index:,} sheep for ${86_413 - 7 * index:,}."
    for index in range(8)
]


class ScriptedEngine:
    """Completes each job at submission, with outputs from a script.

    Attributes:
        job_sizes: The sequence count of each job so far.
    """

    def __init__(self, script):
        """`script` maps a model input to its n-best list. Any other input gets HALLUCINATION."""
        self.job_sizes = []
        self._script = script

    def submit(self, job, context=None, skip_admission=False):
        self.job_sizes.append(len(job.sequences))
        if not job.sequences:
            job.future.set_result([])
        for sequence in list(job.sequences):
            result = self._build_result(sequence.request, job.model.bundle.tokenizer)
            job.finish_sequence(sequence.job_sequence_index, result)

    def _build_result(self, request, tokenizer):
        source_text = tokenizer.decode(request.source_tokens[:-1])
        output_texts = self._script.get(source_text, [HALLUCINATION])
        n_best = getattr(request.search_params, "n_best", 1)
        hypotheses = [
            Hypothesis(
                tokenizer.encode(text)[:-1], log_probability=-1, score=-1, is_truncated=False
            )
            for text in output_texts[:n_best]
        ]
        return DecodeResult(hypotheses)


@pytest.fixture(scope="module")
def pipeline():
    with closing(Pipeline(Settings.load(workers=1))) as pipeline:
        yield pipeline


@pytest.fixture
def translate(pipeline):
    """Translate with a ScriptedEngine, and return the translation and the engine's `job_sizes`."""

    def translate(text, script, output_options=DEFAULT_OPTIONS, **options):
        prepared = preprocess_request(pipeline, translate_request(text, **options), output_options)
        engine = ScriptedEngine(script)
        runner = BlockingRunner()
        response = runner.run(prepared.run(engine, runner))
        return response.translations[0], engine.job_sizes

    return translate


def list_retries(translation):
    return [segment.retry for segment in translation.segments]


def test_adequate_output_is_not_retried(translate):
    translation, job_sizes = translate(SOURCE, {SOURCE: [TRANSLATION]})

    assert translation.text == TRANSLATION
    assert not translation.flags
    assert job_sizes == [1]


@pytest.mark.parametrize("strategy", [Beam(), Greedy(), Beam(size=6, groups=3)], ids=str)
def test_hallucination_is_replaced_from_a_wider_beam(translate, strategy):
    translation, _ = translate(SOURCE, {SOURCE: [HALLUCINATION, TRANSLATION]}, strategy=strategy)

    assert translation.text == TRANSLATION
    assert not translation.flags
    assert list_retries(translation) == [pb.RETRY_WIDER_BEAM]
    assert len(translation.segments[0].hypotheses) == 1


def test_dropped_clause_is_restored_by_translating_clauses(translate):
    script = CLAUSE_SCRIPT | {SOURCE: ["Starke Winde beschädigten die Leitungen."]}
    text = f"- <b>{SOURCE}</b>\n"

    translation, _ = translate(text, script)

    assert translation.text == f"- <b>{TRANSLATION}</b>\n"
    assert not translation.flags
    assert list_retries(translation) == [pb.RETRY_CLAUSES] * 2
    sources = [text[segment.source_start : segment.source_end] for segment in translation.segments]
    assert ", ".join(sources) == f"<b>{SOURCE}</b>"


def test_output_is_flagged_if_no_retry_is_adequate(translate):
    translation, job_sizes = translate(SOURCE, script={})

    assert pb.FLAG_LOW_COVERAGE in translation.flags
    assert job_sizes == [1, 3]


def test_retry_methods_are_selected_once_per_segment(translate):
    with patch.object(
        RetryPolicy,
        "select_retry_methods",
        autospec=True,
        side_effect=RetryPolicy.select_retry_methods,
    ) as select_retry_methods:
        _, job_sizes = translate(SOURCE, script={})

    assert len(job_sizes) == 2
    select_retry_methods.assert_called_once()


def test_missing_fact_is_restored_through_a_placeholder(translate):
    script = {
        "The farm has 40 acres of land.": ["Der Hof hat viel Land."],
        "The farm has <x0> of land.": ["Der Hof hat <x0> Land."],
    }

    translation, _ = translate("The farm has 40 acres of land.", script)

    assert translation.text == "Der Hof hat 40 Acres Land."
    assert not translation.flags
    assert list_retries(translation) == [pb.RETRY_MASKED_FACTS]


def test_invented_number_is_flagged_if_every_retry_has_it(translate):
    translation, _ = translate("The dog came.", {"The dog came.": ["Der Hund kam 2010."]})
    assert translation.flags == [pb.FLAG_NUMBER_CHANGED]


def test_repaired_fact_is_neither_retried_nor_flagged(translate):
    translation, job_sizes = translate("It is 9 miles.", {"It is 9 miles.": ["Es sind 9 km."]})

    assert translation.text == "Es sind 9 Meilen."
    assert translation.segments[0].hypotheses[0].model_text == "Es sind 9 km."
    assert not translation.flags
    assert job_sizes == [1]


def test_raw_output_is_flagged_but_not_repaired(translate):
    script = {"It is 9 miles.": ["Es sind 9 km."]}

    translation, job_sizes = translate("It is 9 miles.", script, raw=True)

    assert translation.text == "Es sind 9 km."
    assert translation.flags == [pb.FLAG_NUMBER_CHANGED]
    assert job_sizes == [1]


@pytest.mark.parametrize(
    "options",
    [
        {"raw": True},
        {"strategy": Exact()},
        {"strategy": Beam(n_best=2)},
        {"strategy": Sample(n=2)},
        {"min_length": 5},
        {"max_length": 50},
        {"constraints": Constraints(prefix="Die")},
        {"output_options": OutputOptions(on_progress=lambda job_sequence_index, tokens: None)},
    ],
    ids=lambda options: next(iter(options)),
)
def test_retry_never_overrides_the_request(translate, options):
    translation, job_sizes = translate(SOURCE, {SOURCE: [HALLUCINATION, TRANSLATION]}, **options)

    assert translation.text == HALLUCINATION
    assert pb.FLAG_LOW_COVERAGE in translation.flags
    assert job_sizes == [1]


def test_retried_translations_are_invariant_to_batch_and_client(
    remote_client, local_client, server
):
    expected = [
        local_client.translate(text, model="fixed-vector").translations[0] for text in RETRIED_TEXTS
    ]
    previous_total = get_metric_total(server, "retried_sentences_total")

    actual = list(remote_client.translate(RETRIED_TEXTS, model="fixed-vector").translations)

    retried_count = get_metric_total(server, "retried_sentences_total") - previous_total
    replaced_count = sum(any(list_retries(translation)) for translation in actual)
    assert 0 < replaced_count <= retried_count
    assert actual == expected


class SlowScriptedEngine(ScriptedEngine):
    """Finishes one sequence of the first job at submission, and the others at the first retry.

    Attributes:
        jobs: All that were submitted.
    """

    def __init__(self, script, error=None):
        """If `error` is set, the first job fails with it, and no retry finishes."""
        super().__init__(script)
        self.jobs = []
        self._error = error

    def submit(self, job, context=None, skip_admission=False):
        self.jobs.append(job)
        first_job = self.jobs[0]
        if job is first_job:
            result = self._build_result(job.sequences[0].request, job.model.bundle.tokenizer)
            job.finish_sequence(0, result)
        elif self._error:
            first_job.fail(self._error)
        else:
            super().submit(job)
            if not first_job.future.done():
                super().submit(first_job)


@pytest.fixture(params=["blocking", "async"])
def run_large_request(request, pipeline):
    def run(engine):
        large_request = translate_request([SOURCE] * MIN_POLLED_SEQUENCES)
        prepared = preprocess_request(pipeline, large_request)
        if request.param == "async":
            return asyncio.run(asyncio.wait_for(prepared.run(engine, pipeline.async_runner), 60))
        runner = BlockingRunner(timeout=60)
        return runner.run(prepared.run(engine, runner))

    return run


def test_large_request_is_retried_while_its_first_job_runs(run_large_request):
    engine = SlowScriptedEngine({SOURCE: [HALLUCINATION, TRANSLATION]})

    response = run_large_request(engine)

    texts = [translation.text for translation in response.translations]
    assert texts == [TRANSLATION] * MIN_POLLED_SEQUENCES
    assert len(engine.jobs) == 3  # The first pass, an early retry, and that of the other texts.


def test_failure_of_the_first_job_cancels_early_retries(run_large_request):
    engine = SlowScriptedEngine({}, error=ArithmeticError("planted"))

    with pytest.raises(ArithmeticError, match="planted"):
        run_large_request(engine)

    assert [job.future.cancelled() for job in engine.jobs] == [False, True]


def test_partial_outputs_join_to_the_retried_translation(remote_client):
    text = " ".join(["The dog runs.", *RETRIED_TEXTS, "The cat sleeps."])
    request = translate_request(text, model="fixed-vector")
    [expected] = remote_client.send(request).translations

    *partial_items, final_item = remote_client.stream([request], partial=True)

    [actual] = final_item.response.translations
    assert any(list_retries(actual))
    assert "".join(item.partial.text for item in partial_items) == actual.text
    assert actual.text == expected.text


def test_sentence_above_clause_split_threshold_is_split_into_clauses(local_client):
    clause = "the council agreed that the old library should be repaired with money from the region"
    text = f"On Tuesday {clause}, and {clause}, but {clause}, and {clause}."

    [translation] = local_client.translate(text).translations
    [unsplit_translation] = local_client.translate(text, splitting="none").translations

    assert len(translation.segments) > 1
    assert pb.FLAG_SOURCE_TOO_LONG not in translation.flags
    assert len(unsplit_translation.segments) == 1
