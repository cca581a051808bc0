"""CUDA against the CPU in float32, for every search on the built-in models. Needs a GPU."""

import pytest

from dragoman.client import Beam, LocalClient
from dragoman.errors import Unavailable
from support.helpers import BUILT_IN_MODEL_NAMES, DECODING_OPTION_SETS, SENTENCES

LOG_PROBABILITY_TOLERANCE = 2e-3
MARKUP = ["The <b>red</b> car is <a href='/cars'>very fast</a>.", "<i>A dog</i> runs."]


@pytest.fixture(scope="module")
def cuda_client():
    try:
        client = LocalClient(device="cuda", precision="float32")
    except Unavailable as error:
        pytest.skip(str(error))
    with client:
        yield client


@pytest.fixture(scope="module")
def cpu_client():
    with LocalClient(device="cpu", precision="float32", workers=2) as client:
        yield client


def list_hypotheses(response):
    segments = [
        segment for translation in response.translations for segment in translation.segments
    ]
    return [hypothesis for segment in segments for hypothesis in segment.hypotheses]


def assert_same_hypotheses(actual, expected):
    assert expected
    for actual_hypothesis, expected_hypothesis in zip(actual, expected, strict=True):
        assert actual_hypothesis.text == expected_hypothesis.text
        assert actual_hypothesis.log_probability == pytest.approx(
            expected_hypothesis.log_probability, abs=LOG_PROBABILITY_TOLERANCE
        )


@pytest.mark.parametrize("model", BUILT_IN_MODEL_NAMES)
@pytest.mark.parametrize("options", [{"strategy": Beam(size=4)}, *DECODING_OPTION_SETS])
def test_search_matches_the_cpu(cuda_client, cpu_client, model, options):
    actual = cuda_client.translate(SENTENCES, model=model, **options)
    expected = cpu_client.translate(SENTENCES, model=model, **options)

    assert_same_hypotheses(list_hypotheses(actual), list_hypotheses(expected))


@pytest.mark.parametrize("model", BUILT_IN_MODEL_NAMES)
def test_score_matches_the_cpu(cuda_client, cpu_client, model):
    items = [(SENTENCES[1], ["Ein Hund rennt.", "Ein Hund läuft.", "Eine Katze schläft."])]

    [actual] = cuda_client.score(items, model=model).items
    [expected] = cpu_client.score(items, model=model).items

    assert_same_hypotheses(actual.candidates, expected.candidates)


@pytest.mark.parametrize("model", BUILT_IN_MODEL_NAMES)
def test_markup_matches_the_cpu(cuda_client, cpu_client, model):
    actual = cuda_client.translate(MARKUP, model=model, format="html")
    expected = cpu_client.translate(MARKUP, model=model, format="html")

    assert_same_hypotheses(list_hypotheses(actual), list_hypotheses(expected))


@pytest.mark.parametrize("model", ["attention", "ensemble", "transformer"])
def test_alignment_matches_the_cpu(cuda_client, cpu_client, model):
    def list_alignment_offsets(client):
        hypotheses = list_hypotheses(client.translate(SENTENCES, model=model, alignment=True))
        links = [link for hypothesis in hypotheses for link in hypothesis.alignment]
        return [(link.source_start, link.target_start) for link in links]

    expected = list_alignment_offsets(cpu_client)

    assert expected
    assert list_alignment_offsets(cuda_client) == expected
