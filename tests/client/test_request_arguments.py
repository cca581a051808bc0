"""Arguments that Python could iterate, but in a way that the caller cannot have meant."""

import pytest

from dragoman.client import Arm, Constraints, score_request, translate_request
from dragoman.client.requests import build_compare_request
from dragoman.errors import InvalidArgument


@pytest.mark.parametrize(
    ("build_request", "argument", "expected_field"),
    [
        (translate_request, {"title": "A dog runs."}, "texts"),
        (translate_request, {"A dog runs.", "Yes."}, "texts"),
        (translate_request, b"A dog runs.", "texts"),
        (translate_request, ["Yes.", None], "texts[1]"),
        (build_compare_request, {"title": "A dog runs."}, "texts"),
        (score_request, {"Hi": "Hallo"}, "items"),
        (score_request, ("Hi", "Ja"), "items[0]"),
        (score_request, [{"source": "Yes.", "candidates": "Ja."}], "items[0]"),
        (score_request, [("Yes.", {"ours": "Ja."})], "items[0].candidates"),
    ],
)
def test_ambiguous_collection_is_rejected(build_request, argument, expected_field):
    with pytest.raises(InvalidArgument) as error:
        build_request(argument)

    assert error.value.field == expected_field


def test_single_string_is_one_element_of_a_repeated_field():
    constraints = Constraints(banned="Hund", required="Katze", prefix="Die")

    assert constraints == Constraints(banned=["Hund"], required=["Katze"], prefix="Die")
    assert translate_request("", constraints={"banned": "Hund"}).decoding.constraints.banned == [
        "Hund"
    ]
    assert Arm(name="ours", outputs="Ja.").outputs == ["Ja."]
    assert [arm.model for arm in build_compare_request("Yes.", "attention").arms] == ["attention"]
