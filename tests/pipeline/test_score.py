"""Scoring given translations: forced decoding, the Score RPC and `dragoman score`."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dragoman.client import Candidate, Flag
from dragoman.errors import InvalidArgument
from support.fake_model import EOS_ID, FakeModel, decode_hypotheses
from support.helpers import (
    BUILT_IN_MODEL_NAMES,
    DECODING_OPTION_SETS,
    SENTENCES,
    get_first_segment_hypotheses,
)

SOURCE = "A dog runs."
CORRECT = "Ein Hund rennt."
INCORRECT = "Eine Katze schläft."
TOKEN_LISTS = st.lists(st.sampled_from([1, 4, 5]), max_size=40)


@given(st.lists(TOKEN_LISTS, min_size=1, max_size=40), st.booleans())
def test_forced_decoding_returns_the_model_log_probabilities(engine, outputs, is_recurrent):
    source = [4, 5]
    fake_model = FakeModel(is_recurrent=is_recurrent)
    job = fake_model.create_scoring_job(source, outputs)
    [sequence] = job.sequences

    [hypotheses] = decode_hypotheses(engine, job)

    assert [hypothesis.tokens for hypothesis in hypotheses] == outputs
    for hypothesis in hypotheses:
        tokens = hypothesis.tokens
        expected = [
            fake_model.compute_next_log_probabilities(source, tokens[:position])[token]
            for position, token in enumerate([*tokens, EOS_ID])
        ]
        assert hypothesis.token_log_probabilities == pytest.approx(expected)
        assert hypothesis.log_probability == fake_model.compute_log_probability(source, tokens)
    prefixes = {tuple(tokens[:length]) for tokens in outputs for length in range(len(tokens) + 1)}
    assert sum(fake_model.step_row_counts) == len(prefixes)  # A shared prefix is decoded once.
    assert max(fake_model.step_row_counts) <= sequence.cost.max_rows


@pytest.mark.parametrize("model", BUILT_IN_MODEL_NAMES)
@pytest.mark.parametrize("options", DECODING_OPTION_SETS)
def test_score_reproduces_the_log_probabilities_of_a_search(client, model, options):
    response = client.translate(SENTENCES[9], model=model, exact_scores=True, raw=True, **options)
    hypotheses = get_first_segment_hypotheses(response)
    candidates = [Candidate(token_ids=hypothesis.token_ids) for hypothesis in hypotheses]

    [item] = client.score([(SENTENCES[9], candidates)], model=model).items

    for actual, expected in zip(item.candidates, hypotheses, strict=True):
        assert actual.text == expected.text
        assert actual.log_probability == pytest.approx(expected.log_probability, abs=1e-3)


def test_ranking_interpolates_own_scores(client):
    candidates = [Candidate(text=INCORRECT, own_score=0), Candidate(text=CORRECT, own_score=-30)]

    interpolated = client.score([(SOURCE, candidates)])
    model_only = client.score([(SOURCE, candidates)], own_weight=0, length_penalty=0)

    assert interpolated.ranking.own_weight == 0.5
    assert interpolated.ranking.length_penalty == 1
    assert interpolated.items[0].order == [0, 1]
    assert model_only.items[0].order == [1, 0]
    correct = interpolated.items[0].candidates[1]
    assert correct.score == pytest.approx((correct.log_probability / len(correct.pieces) - 30) / 2)
    assert model_only.items[0].candidates[1].score == correct.log_probability


def test_score_accepts_empty_overlong_and_unnormalized_texts(client):
    spaced_text = " Ein  Hund rennt. "
    pairs = [("", ""), (SOURCE, [CORRECT, spaced_text]), ("the " * 200, "")]

    items = client.score(pairs, alignment=True).items

    assert [item.flags for item in items] == [[], [], [Flag.FLAG_SOURCE_TOO_LONG]]
    normalized, spaced = items[1].candidates
    assert spaced.text == spaced_text
    assert spaced.log_probability == normalized.log_probability
    assert "Hund" in [spaced_text[link.target_start : link.target_end] for link in spaced.alignment]


@pytest.mark.parametrize(
    ("candidates", "options", "message"),
    [
        ([], {}, r"items\[0\].candidates: there must be 1 to 1000"),
        (["der " * 600], {}, r"candidates\[0\].* has 601 "),
        ([Candidate(token_ids=[9000])], {}, "must be from 0 to 8191"),
        ([Candidate(token_ids=[-1])], {}, "must be from 0 to 8191"),
        ([Candidate(token_ids=[5, 3])], {}, "without the end token"),
        ([Candidate(token_ids=[5] * 513)], {}, "the limit is 512"),
        ([Candidate(text="a", token_ids=[5])], {}, "both"),
        ([Candidate(text="a", own_score=0), "b"], {}, "1 of 2 candidates"),
        ([Candidate(own_score=float("nan"))], {}, "finite"),
        (["a"], {"own_weight": 0.5}, "0 of 1 candidates"),
        (["a"], {"length_penalty": 9}, "ranking.length_penalty: must be from 0 to 5"),
    ],
)
def test_invalid_candidates_are_rejected(client, candidates, options, message):
    with pytest.raises(InvalidArgument, match=message):
        client.score([(SOURCE, candidates)], **options)


@pytest.fixture
def run_score(run_cli, tmp_path):
    """Run `dragoman score` on two files with the given contents."""

    def run_score(source_text, candidates_flag, candidates_text, *flags, status=0):
        source_path = tmp_path / "source"
        candidates_path = tmp_path / "candidates"
        source_path.write_text(source_text, encoding="utf-8")
        candidates_path.write_text(candidates_text, encoding="utf-8")
        file_flags = ["--source", source_path, candidates_flag, candidates_path]
        return run_cli("score", *file_flags, *flags, status=status)

    return run_score


def test_score_command_prints_a_score_per_line(run_score, local_client, server, monkeypatch):
    monkeypatch.setattr("dragoman.client.chunking.MAX_CHUNK_SCORED_CHARACTERS", 50)
    pairs = [(SOURCE, CORRECT), ("", ""), (SOURCE, INCORRECT)] * 3
    source_text = "\n".join(source for source, _ in pairs)
    target_text = "\n".join(target for _, target in pairs)

    stdout, stderr = run_score(
        source_text, "--target", target_text + "\n\n", "--server", server.address
    )

    expected = [item.candidates[0].log_probability for item in local_client.score(pairs).items]
    assert [float(score) for score in stdout.split()] == pytest.approx(expected, abs=1e-5)
    assert stderr.startswith("transformer (en-de, int8 on cpu)")
    json_lines = run_score(source_text, "--target", target_text, "--json").out.splitlines()
    assert json.loads(json_lines[0])["candidates"][0]["pieces"][-1] == "</s>"


def test_score_command_reranks_an_n_best_list(run_score):
    source_text = f"{SOURCE}\n\nYes.\n"
    scored_entries = f"\n\n0 ||| {INCORRECT} ||| lm= -1 ||| -1\n0|||{CORRECT}|||lm= -2|||-2|||0-0\n"
    n_best = "2 ||| Ja." + scored_entries

    stdout = run_score(source_text, "--n-best", n_best).out

    rows = [line.split(" ||| ") for line in stdout.splitlines()]
    assert [row[:2] for row in rows] == [["0", CORRECT], ["0", INCORRECT], ["2", "Ja."]]
    assert rows[0][2].startswith("lm= -2 dragoman= -")
    assert rows[0][4] == "0-0"
    assert run_score(source_text, "--n-best", n_best, "--best").out == f"{CORRECT}\n\nJa.\n"
    scored_n_best = "2|||Ja.||||||0" + scored_entries
    stdout = run_score(source_text, "--n-best", scored_n_best, "--best", "--own-weight=1").out
    assert stdout == f"{INCORRECT}\n\nJa.\n"


@pytest.mark.parametrize(
    ("arguments", "fragments"),
    [
        (("--target", "a\n"), ["source has 2 lines and "]),
        (("--target", "a\n" + "der " * 600), ["candidates: line 2", " has 601 "]),
        (("--n-best", "0 ||| a\nb\n"), ["candidates: line 2 is not like"]),
        (("--n-best", "1 ||| a\n2 ||| b\n"), ["line 2 is for sentence 2, and the source has 2"]),
        (("--n-best", "0 ||| a\n"), ["sentence 1 (they are numbered from 0) has 0 translations"]),
        (("--n-best", "0 ||| a ||| ||| -1,5\n"), ["'-1,5' is not a number"]),
        (("--n-best", "0 ||| a\n1 ||| b\n", "--own-weight=1"), ["line 1 has no score"]),
    ],
)
def test_score_command_reports_where_a_file_is_invalid(run_score, arguments, fragments):
    stdout, stderr = run_score("Yes.\nNo.\n", *arguments, status=1)

    assert stdout == ""
    for fragment in fragments:
        assert fragment in stderr
