"""Tests that `AnalysisRunner` converts the request field of an error to a line number."""

from unittest.mock import Mock

import pytest

from dragoman.analysis.arms import ModelArm
from dragoman.analysis.runner import AnalysisRunner, ScoringInput
from dragoman.errors import InvalidArgument
from dragoman.v1 import translation_pb2 as pb


@pytest.mark.parametrize(
    ("field", "expected"),
    [
        ("items[1].source", "line 7: is invalid"),
        ("items[0].candidates[0]", "a candidate translation of line 3: is invalid"),
        ("model", "model: is invalid"),
    ],
)
def test_score_candidates_names_line_of_rejected_item(field, expected):
    client = Mock(send_score=Mock(side_effect=InvalidArgument("is invalid", field)))
    arm = ModelArm("arm", pb.Model(), pb.TranslateResponse())
    inputs = [ScoringInput(3, "Yes.", ["Ja."]), ScoringInput(7, "No.", ["Nein."])]

    with pytest.raises(InvalidArgument) as raised:
        AnalysisRunner(client).score_candidates(arm, inputs, progress_label="")

    assert str(raised.value) == expected


@pytest.mark.parametrize(
    ("field", "expected"),
    [("texts[1]", "line 7: is invalid"), ("decoding", "line 7: decoding: is invalid")],
)
def test_stream_requests_names_line_of_rejected_text(field, expected):
    error = pb.Error(message=f"{field}: is invalid", field=field, description="is invalid")
    response = pb.TranslateResponse(translations=[pb.Translation(), pb.Translation(error=error)])

    def stream_responses(requests):
        yield pb.TranslateStreamResponse(response=response)

    runner = AnalysisRunner(Mock(stream=stream_responses))
    with pytest.raises(InvalidArgument) as raised:
        runner.stream_requests([], line_numbers=[3, 7], progress_label="")

    assert str(raised.value) == expected
