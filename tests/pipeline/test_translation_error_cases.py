"""Regression tests for the translation errors in cases/faults.jsonl, with default settings."""

import json
import re
from pathlib import Path

import pytest

from support.helpers import BUILT_IN_MODEL_NAMES

CASES_PATH = Path(__file__).parents[1] / "cases" / "faults.jsonl"
CASES = [json.loads(line) for line in CASES_PATH.read_bytes().splitlines()]


def translate_case(client, case, **options):
    response = client.translate(case["text"], format=case.get("format", "text"), **options)
    return response.translations[0].text


def assert_spans_are_preserved(case, output):
    for span in case.get("keep", []):
        assert output.count(span) == case["text"].count(span), output
    if case.get("unchanged"):
        assert output == case["text"]


@pytest.mark.parametrize("case", CASES, ids=[case["kind"] for case in CASES])
def test_default_model_avoids_translation_error(remote_client, case):
    output = translate_case(remote_client, case)

    assert_spans_are_preserved(case, output)
    for pattern in case.get("match", []):
        assert re.search(pattern, output, re.IGNORECASE), output
    for pattern in case.get("forbid", []):
        assert not re.search(pattern, output, re.IGNORECASE), output


@pytest.mark.parametrize("model", BUILT_IN_MODEL_NAMES)
def test_every_model_preserves_protected_spans(local_client, model):
    for case in CASES:
        assert_spans_are_preserved(case, translate_case(local_client, case, model=model))
