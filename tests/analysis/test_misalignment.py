"""The detection of references that are shifted against their sources."""

from random import Random
from string import ascii_lowercase

from hypothesis import given
from hypothesis import strategies as st

from dragoman.analysis.misalignment import OFFSETS, WINDOW_SENTENCES, find_misalignment
from support.helpers import SENTENCES, write_lines

SENTENCE_COUNT = 100


def generate_pairs(seed):
    """Return outputs and references that share half of their words."""
    rng = Random(seed)

    def generate_phrase():
        return " ".join("".join(rng.choices(ascii_lowercase, k=5)) for _ in range(5))

    phrases = [generate_phrase() for _ in range(SENTENCE_COUNT)]
    return [[f"{phrase} {generate_phrase()}" for phrase in phrases] for _ in range(2)]


@given(seed=st.integers(0, 1000), start=st.integers(0, 70), offset=st.sampled_from(OFFSETS))
def test_shift_is_found_near_its_start(seed, start, offset):
    outputs, references = generate_pairs(seed)
    assert find_misalignment(outputs, references) is None
    if offset > 0:
        shifted = [*references[:start], *["extra"] * offset, *references[start:-offset]]
    else:
        shifted = [*references[:start], *references[start - offset :], *["extra"] * -offset]

    misalignment = find_misalignment(outputs, shifted)

    assert misalignment.offset == offset
    assert abs(misalignment.start_index - start) <= WINDOW_SENTENCES


def test_evaluate_warns_only_of_shifted_references(run_cli, server, remote_client, tmp_path):
    def evaluate(references):
        source_path = write_lines(tmp_path / "source", SENTENCES)
        reference_path = write_lines(tmp_path / "reference", references)
        flags = [f"--server={server.address}", "--beam-sizes=4", "--json"]
        return run_cli(
            "evaluate", "--source", source_path, "--reference", reference_path, *flags
        ).err

    translations = remote_client.translate(SENTENCES, model="attention").translations
    references = [translation.text for translation in translations]

    assert "misaligned" not in evaluate(references)
    assert "the reference 1 line above its own" in evaluate([*references[1:], "Ende."])
