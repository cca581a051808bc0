"""End-to-end tests of the input categories in cases/text.jsonl."""

import json
import re
from pathlib import Path

import pytest

from dragoman.client import LocalClient
from support.helpers import BASE_MODEL_NAMES, DECODING_OPTION_SETS

CASES_PATH = Path(__file__).parents[1] / "cases" / "text.jsonl"
CASES = [json.loads(line) for line in CASES_PATH.read_bytes().splitlines()]
SHORT_CASES = [case for case in CASES if len(case["text"]) < 200]
# The indentation and list marker of each line ("  - ", "1. "), and its trailing whitespace.
LAYOUT = re.compile(r"^\s*(?:- |\d\. )?|\s*$", re.MULTILINE)


def assert_spans_and_layout_are_preserved(case, output):
    for span in case.get("keep", []):
        assert output.count(span) == 1, (span, output)
    if case.get("unchanged"):
        assert output == case["text"]
    if case.get("layout"):
        assert LAYOUT.findall(output) == LAYOUT.findall(case["text"])


def assert_cases_are_preserved(client, cases, **options):
    response = client.translate([case["text"] for case in cases], **options)
    for case, translation in zip(cases, response.translations, strict=True):
        assert_spans_and_layout_are_preserved(case, translation.text)


@pytest.mark.parametrize("case", CASES, ids=[case["kind"] for case in CASES])
def test_grpc_and_cli_translate_case_as_expected(case, remote_client, server, run_cli):
    output = remote_client.translate(case["text"]).translations[0].text
    cli_output = run_cli("translate", "--server", server.address, "--", case["text"]).out

    assert_spans_and_layout_are_preserved(case, output)
    for pattern in case.get("match", []):
        assert re.search(pattern, output), output
    if "max_length" in case:
        assert len(output) <= case["max_length"]
    assert cli_output == output + "\n"


@pytest.mark.parametrize("model", BASE_MODEL_NAMES)
def test_every_model_preserves_spans_and_layout(model, local_client):
    assert_cases_are_preserved(local_client, CASES, model=model)


@pytest.mark.parametrize(
    "options", [options for options in DECODING_OPTION_SETS if "strategy" in options], ids=str
)
def test_every_search_strategy_preserves_spans_and_layout(options, local_client):
    assert_cases_are_preserved(local_client, SHORT_CASES, **options)


@pytest.mark.parametrize("model", ["tiny-t5", "tiny-fixed-vector"])
def test_untrained_model_without_placeholder_tokens_preserves_spans_and_layout(model, tiny_zoo):
    with LocalClient(zoo=tiny_zoo) as client:
        assert_cases_are_preserved(client, CASES, model=model, max_length=12)
