"""Measure the recall of `diagnose` on injected omissions, and its flag rate on normal outputs.

An omission is injected by translating a source with one content word deleted, and diagnosing that
translation against the complete source.

Example: python -m load.studies.omission_detection --source newstest2015.en
"""

from argparse import ArgumentParser
from pathlib import Path
from random import Random

from dragoman.analysis.arms import ModelArm, get_top_hypothesis
from dragoman.analysis.dataset import AnalysisDataset
from dragoman.analysis.diagnosis.attribution import compute_attributions
from dragoman.analysis.diagnosis.coverage import find_omitted_indices, is_content_word
from dragoman.analysis.runner import AnalysisRunner
from dragoman.client import Arm, LocalClient
from load.support.harness import read_lines, sample_evenly

SOURCE_LANGUAGE = "en"
LANGUAGES = (SOURCE_LANGUAGE, "de")
MAX_LINES = 200
MIN_CONTENT_WORDS = 3


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, required=True, help="English, one sentence per line")
    lines = sample_evenly(read_lines(parser.parse_args().source), MAX_LINES)
    sources = [line for line in lines if len(find_content_indices(line)) >= MIN_CONTENT_WORDS]
    content_word_count = sum(len(find_content_indices(source)) for source in sources)
    deleted_indices = [Random(source).choice(find_content_indices(source)) for source in sources]
    shortened_sources = list(map(delete_word, sources, deleted_indices, strict=True))

    with LocalClient() as client:
        runner = AnalysisRunner(client)
        arm_specs = [Arm(model=name) for name in runner.list_default_models(LANGUAGES)]
        for arm in runner.resolve_arms(arm_specs, LANGUAGES, is_raw=True):
            assert isinstance(arm, ModelArm)
            injected_omissions = detect_omissions(runner, arm, sources, shortened_sources)
            normal_omissions = detect_omissions(runner, arm, sources, sources)
            detected_count = sum(
                index in omissions
                for index, omissions in zip(deleted_indices, injected_omissions, strict=True)
            )
            flag_rate = sum(map(len, normal_omissions)) / content_word_count
            print(
                f"{arm.name}: {detected_count} of {len(sources)} injected omissions detected; "
                f"{flag_rate:.1%} of content words flagged in normal outputs"
            )


def find_content_indices(line: str) -> list[int]:
    words = line.split()
    return [index for index, word in enumerate(words) if is_content_word(word, SOURCE_LANGUAGE)]


def delete_word(line: str, index: int) -> str:
    words = line.split()
    del words[index]
    return " ".join(words)


def detect_omissions(
    runner: AnalysisRunner, arm: ModelArm, sources: list[str], model_inputs: list[str]
) -> list[list[int]]:
    """Translate `model_inputs`, and return the omitted word indices of each of `sources`."""
    translations = runner.run_arm(arm, AnalysisDataset.from_texts(model_inputs)).translations
    hypotheses = [get_top_hypothesis(translation) for translation in translations]
    dataset = AnalysisDataset.from_texts(sources)
    attributions = compute_attributions(runner, arm, dataset, hypotheses)
    return [find_omitted_indices(attribution, SOURCE_LANGUAGE) for attribution in attributions]


if __name__ == "__main__":
    main()
