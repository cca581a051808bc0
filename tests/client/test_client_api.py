"""The documented behavior of the clients. The `client` fixture is local and then remote."""

import asyncio
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dragoman.bundle.registry import BundleRegistry
from dragoman.client import (
    AsyncClient,
    AsyncLocalClient,
    Beam,
    FinishReason,
    Flag,
    Greedy,
    LocalClient,
    score_request,
    translate_request,
)
from dragoman.errors import DeadlineExceeded, InvalidArgument, UnknownModel
from dragoman.export.checkpoint_resolver import get_bundle_checkpoint
from dragoman.v1 import translation_pb2 as pb
from support.helpers import (
    BASE_MODEL_NAMES,
    BUILT_IN_MODEL_NAMES,
    LONG_RUNNING_REQUEST,
    SENTENCES,
    get_first_segment_hypotheses,
)


@pytest.mark.parametrize("model", BUILT_IN_MODEL_NAMES)
@pytest.mark.parametrize("strategy", [Greedy(), Beam(size=12)])
def test_every_built_in_model_translates_into_german(client, model, strategy):
    texts = ["A dog runs.", "A woman is reading a book."]

    response = client.translate(texts, model=model, strategy=strategy)

    first, second = response.translations
    assert "Hund" in first.text
    assert "Buch" in second.text
    assert first.finish_reason == FinishReason.FINISH_REASON_END
    assert first.flags == []
    assert first.length_ratio == len(first.text) / len(texts[0])
    assert (response.model, response.precision, response.device) == (model, "int8", "cpu")
    assert response.weights_sha256 == BundleRegistry().get_bundle(model).weights_sha256


@pytest.mark.parametrize("model", BASE_MODEL_NAMES)
def test_log_probability_matches_pytorch_including_end_token(model):
    source = SENTENCES[8]
    with LocalClient(precision="float32") as client:
        response = client.translate(source, model=model, strategy=Beam(size=5, n_best=5))

    hypotheses = get_first_segment_hypotheses(response)
    assert len({tuple(hypothesis.token_ids) for hypothesis in hypotheses}) == 5
    scores = [hypothesis.score for hypothesis in hypotheses]
    assert scores == sorted(scores, reverse=True)

    bundle = BundleRegistry().get_bundle(model)
    torch_model = get_bundle_checkpoint(bundle).load_model()
    vocabulary = bundle.manifest.vocabulary
    source_ids = bundle.tokenizer.encode(source)
    source_batch = torch.tensor([source_ids])
    source_lengths = torch.tensor([len(source_ids)])
    for hypothesis in hypotheses:
        target_ids = torch.tensor([vocabulary.start, *hypothesis.token_ids, vocabulary.end])
        logits = torch_model(source_batch, source_lengths, target_ids[None, :-1])
        loss = torch.nn.functional.cross_entropy(logits[0], target_ids[1:], reduction="sum")
        assert hypothesis.log_probability == pytest.approx(-loss.item(), abs=1e-3)
        length = len(hypothesis.token_ids) + 1
        assert hypothesis.score == pytest.approx(hypothesis.log_probability / length)


@pytest.mark.parametrize("model", BUILT_IN_MODEL_NAMES)
def test_translation_is_batch_invariant(client, model):
    def translate_batch(texts, beam_size):
        response = client.translate(texts, model=model, strategy=Beam(size=beam_size))
        return list(response.translations)

    def translate_case(case):
        text, beam_size = case
        return translate_batch([text], beam_size)[0]

    beam_sizes = (1, 4, 9)
    cases = [(text, beam_size) for beam_size in beam_sizes for text in SENTENCES]
    expected_by_case = {case: translate_case(case) for case in cases}

    batch = SENTENCES * 3
    for beam_size in beam_sizes:
        expected = [expected_by_case[text, beam_size] for text in batch]
        assert translate_batch(batch, beam_size) == expected

    # Concurrent requests join batches that are already running.
    random.Random(0).shuffle(cases)
    with ThreadPoolExecutor(8) as executor:
        actual = list(executor.map(translate_case, cases))
    assert actual == [expected_by_case[case] for case in cases]


def test_response_reports_decoding_with_defaults_filled_in(client):
    default_beam = Beam(
        size=4, length_penalty=1, n_best=1, gnmt_length=False, coverage_penalty=0, groups=1
    )

    response = client.translate("A dog runs.")

    assert response.model == "transformer"
    assert response.decoding == pb.Decoding(beam=default_beam, min_length=1)
    repeated = client.send(pb.TranslateRequest(texts=["A dog runs."], decoding=response.decoding))
    assert repeated.decoding == response.decoding
    assert repeated.translations == response.translations
    assert client.translate([], strategy=Greedy()).decoding.WhichOneof("strategy") == "greedy"


def test_explicit_zero_differs_from_omitted_parameter(client):
    response = client.translate("A dog runs.", strategy=Beam(length_penalty=0))

    best_hypothesis = get_first_segment_hypotheses(response)[0]
    assert best_hypothesis.score == best_hypothesis.log_probability
    assert response.decoding.beam.HasField("length_penalty")
    assert response.decoding.beam.length_penalty == 0
    assert response.decoding.min_length == 0

    assert client.translate([], strategy=Beam()).decoding.beam.length_penalty == 1
    assert client.translate([], min_length=0).decoding.min_length == 0
    assert client.translate([]).decoding.min_length == 1


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"strategy": Beam(size=0)}, "decoding.beam.size: must be from 1 to 1000, not 0"),
        ({"strategy": Beam(size=1001)}, "decoding.beam.size: must be from 1 to 1000, not 1001"),
        ({"strategy": Beam(n_best=0)}, "decoding.beam.n_best: must be from 1 to"),
        ({"strategy": Beam(size=2, n_best=3)}, r"n_best must be from 1 to size \(2\)"),
        ({"strategy": Beam(length_penalty=-1)}, "length_penalty: must be from 0 to 5"),
        ({"strategy": Beam(length_penalty=float("nan"))}, "length_penalty: must be from 0 to 5"),
        ({"max_length": 0}, "decoding.max_length: must be from 1 to 512, not 0"),
        ({"min_length": 513}, "decoding.min_length: must be from 0 to 512"),
        ({"min_length": 9, "max_length": 8}, r"min_length must be from 0 to max_length \(8\)"),
        ({"strategy": "beam"}, "strategy: must be"),
    ],
)
def test_invalid_parameter_error_names_field_and_range(client, options, expected_message):
    with pytest.raises(InvalidArgument, match=expected_message):
        client.translate("A dog runs.", **options)


@pytest.mark.parametrize("field", ["strategy", "format", "splitting"])
def test_request_builder_reports_invalid_field(field):
    with pytest.raises(InvalidArgument, match="not 'unspecified'") as raised:
        translate_request("Yes.", **{field: "unspecified"})

    assert raised.value.field == field


@pytest.mark.parametrize("model", ["gpt", "../transformer", pytest.param("x" * 100_000, id="long")])
def test_unknown_model_error_lists_available_models(client, model):
    with pytest.raises(UnknownModel, match="attention, ensemble, fixed-vector, transformer"):
        client.translate("A dog runs.", model=model)


def test_blank_text_is_returned_unchanged(client):
    texts = ["", "A dog runs.", " \t\r\n", "\N{NO-BREAK SPACE}"]

    empty, sentence, *whitespace = client.translate(texts).translations

    assert "Hund" in sentence.text
    assert [translation.text for translation in whitespace] == texts[2:]
    assert empty.text == ""
    assert empty.finish_reason == FinishReason.FINISH_REASON_NOTHING_TO_TRANSLATE
    assert not empty.HasField("log_probability")


def test_length_limits_are_enforced_and_truncation_is_flagged(client):
    [truncated] = client.translate(SENTENCES[-1], max_length=3).translations
    [extended] = client.translate("Yes.", min_length=40).translations

    assert len(truncated.segments[0].hypotheses[0].token_ids) == 3
    assert truncated.finish_reason == FinishReason.FINISH_REASON_MAX_LENGTH
    assert truncated.flags == [Flag.FLAG_CUT_OFF, Flag.FLAG_TOO_SHORT, Flag.FLAG_LOW_COVERAGE]
    assert len(extended.segments[0].hypotheses[0].token_ids) >= 40


def build_source(token_count):
    """Return a text of `token_count` tokens, including the end token."""
    return "the " * (token_count - 1)


def test_raw_source_over_trained_length_is_flagged(client):
    token_counts = [128, 129, 512]

    response = client.translate(map(build_source, token_counts), strategy=Greedy(), raw=True)

    translations = response.translations
    assert [translation.segments[0].source_length for translation in translations] == token_counts
    is_flagged = [Flag.FLAG_SOURCE_TOO_LONG in translation.flags for translation in translations]
    assert is_flagged == [False, True, True]


def test_request_over_size_limits_is_rejected(client):
    with pytest.raises(InvalidArgument, match=r"texts\[1\]: the text has 513 .*the limit is 512"):
        client.translate(["Yes.", build_source(513)], raw=True)
    with pytest.raises(InvalidArgument, match=r"texts\[0\]: the text has 1000000 characters"):
        client.translate("x" * 1_000_000, raw=True)
    with pytest.raises(InvalidArgument, match="may have 10000 texts"):
        client.translate(["Yes."] * 10_001)


@pytest.mark.parametrize("model", BUILT_IN_MODEL_NAMES)
def test_maximum_output_length_and_beam_size_are_supported(local_client, model):
    long_response = local_client.translate("Yes.", model=model, strategy=Greedy(), min_length=512)
    wide_response = local_client.translate(
        "Yes.", model=model, strategy=Beam(size=1000, n_best=1000), max_length=4
    )

    assert len(get_first_segment_hypotheses(long_response)[0].token_ids) == 512
    hypotheses = get_first_segment_hypotheses(wide_response)
    assert len({tuple(hypothesis.token_ids) for hypothesis in hypotheses}) == 1000


@given(st.lists(st.text(max_size=20), max_size=4))
def test_translate_accepts_arbitrary_text(client, texts):
    response = client.translate(texts, strategy=Greedy(), max_length=8)

    for text, translation in zip(texts, response.translations, strict=True):
        if text.strip():
            assert -1e3 < translation.log_probability <= 0
            assert translation.text.strip() or Flag.FLAG_EMPTY in translation.flags
        else:
            assert translation.text == text


def test_lone_surrogate_is_rejected_with_its_field(client):
    with pytest.raises(InvalidArgument, match="is not valid Unicode") as raised:
        client.translate(["Yes.", "\ud800"])
    assert raised.value.field == "texts[1]"

    with pytest.raises(InvalidArgument, match="is not valid Unicode") as raised:
        score_request([("Yes.", "Ja."), ("Yes.", "\ud800")])
    assert raised.value.field == "items[1]"


def test_timeout_raises_deadline_exceeded(client):
    with pytest.raises(DeadlineExceeded):
        client.translate(**LONG_RUNNING_REQUEST, timeout=0.05)


def test_list_models_returns_built_in_models_with_license_terms(client):
    response = client.list_models()

    assert [model.name for model in response.models] == list(BUILT_IN_MODEL_NAMES)
    assert response.default_model == "transformer"
    assert all("Non-commercial" in model.card.terms for model in response.models)


@pytest.mark.parametrize("is_remote", [False, True])
def test_async_clients_match_blocking_client(local_client, server, is_remote):
    async def check_async_client():
        client = AsyncClient(server.address) if is_remote else AsyncLocalClient()
        async with client:
            responses = await asyncio.gather(*map(client.translate, SENTENCES))
            assert [response.translations[0] for response in responses] == expected_translations
            with pytest.raises(UnknownModel):
                await client.translate("Yes.", model="gpt")
            with pytest.raises(DeadlineExceeded):
                await client.translate(**LONG_RUNNING_REQUEST, timeout=0.05)
            assert await client.list_models() == expected_models

    expected_translations = list(local_client.translate(SENTENCES).translations)
    expected_models = local_client.list_models()
    asyncio.run(check_async_client())
