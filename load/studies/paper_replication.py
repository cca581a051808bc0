"""Replicate the papers' experiments on Multi30k, and print the tables of docs/findings.md."""

import argparse
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dragoman.analysis.arms import ArmRun, ModelArm
from dragoman.analysis.dataset import AnalysisDataset
from dragoman.analysis.diagnosis.prefix_recovery import check_prefix_recovery
from dragoman.analysis.runner import AnalysisRunner
from dragoman.cli.commands.train import add_recipe_override_argument
from dragoman.client import LocalClient
from dragoman.mt_metrics.bleu_chrf import MetricStatistics, score_system
from dragoman.mt_metrics.bootstrap import BootstrapDistribution, Estimate, compute_resampled_sums
from dragoman.v1 import translation_pb2 as pb
from load.studies.train_variants import RecipeVariant, train_and_export_variants
from load.support.harness import read_lines

SOURCE_LANGUAGE = "en"
TARGET_LANGUAGE = "de"
DEFAULT_BEAM_SIZE = 4
ENSEMBLE_NAME = "seed-ensemble"
ENSEMBLE_MEMBER_COUNT = 5
ENSEMBLE_BEAM_SIZES = (1, 2, 12)
WORD_COUNT_BUCKETS = {
    "1-10": range(11),
    "11-15": range(11, 16),
    "16-20": range(16, 21),
    "21+": range(21, 999),
    "All": range(999),
}

ARCHITECTURE_VARIANTS = {
    name: RecipeVariant(name, architecture=name)
    for name in [
        "rctm",
        "gru",
        "fixed-vector",
        "rnnsearch",
        "attention",
        "pointer-generator",
        "transformer",
    ]
}
GRU_VARIANT = ARCHITECTURE_VARIANTS["gru"]
RNNSEARCH_VARIANT = ARCHITECTURE_VARIANTS["rnnsearch"]
REVERSED_SOURCE_VARIANT = ARCHITECTURE_VARIANTS["fixed-vector"]
FORWARD_SOURCE_VARIANT = RecipeVariant(
    "forwards", "fixed-vector", overrides=("model.hyperparameters.reverse_source=false",)
)
# The alternatives to teacher forcing.
INPUT_POLICY_VARIANTS = [
    RecipeVariant(
        "scheduled-sampling",
        "fixed-vector",
        overrides=('regime.name="scheduled-sampling"', "regime.last_share=0.25"),
    ),
    RecipeVariant("free-running", "fixed-vector", overrides=('regime.name="free-running"',)),
]

Table = Iterator[Sequence[object]]  # The header, then the rows.


class ModelEvaluator:
    """Scores models on one test set, and caches their translations.

    `seed_count` is the number of models on each side of a comparison.
    """

    def __init__(self, runner: AnalysisRunner, dataset: AnalysisDataset, seed_count: int) -> None:
        self.dataset = dataset
        self.seed_count = seed_count
        self._runner = runner
        self._runs: dict[tuple[str, int], ArmRun] = {}

    def resolve_arm(self, model_name: str, beam_size: int = DEFAULT_BEAM_SIZE) -> ModelArm:
        spec = pb.Arm(model=model_name, decoding=pb.Decoding(beam=pb.Beam(size=beam_size)))
        [arm] = self._runner.resolve_arms([spec], (SOURCE_LANGUAGE, TARGET_LANGUAGE), is_raw=True)
        assert isinstance(arm, ModelArm)
        return arm

    def get_outputs(self, model_name: str, beam_size: int = DEFAULT_BEAM_SIZE) -> list[str]:
        key = (model_name, beam_size)
        if key not in self._runs:
            arm = self.resolve_arm(model_name, beam_size)
            self._runs[key] = self._runner.run_arm(arm, self.dataset)
        return self._runs[key].outputs

    def compute_bleu(
        self, model_names: Sequence[str], beam_size: int = DEFAULT_BEAM_SIZE
    ) -> MetricStatistics:
        """Pool the models' BLEU statistics, so that a resampled sentence has all its outputs."""
        scores = []
        for name in model_names:
            outputs = self.get_outputs(name, beam_size)
            scores.append(score_system(outputs, self.dataset.references, TARGET_LANGUAGE).bleu)
        pooled_statistics = np.sum([score.sentence_statistics for score in scores], axis=0)
        return MetricStatistics(scores[0].metric, pooled_statistics)

    def format_bleu_by_seed(
        self, model_names: Sequence[str], beam_size: int = DEFAULT_BEAM_SIZE
    ) -> str:
        scores = [self.compute_bleu([name], beam_size).corpus_score for name in model_names]
        return ", ".join(f"{score.value:.1f}" for score in scores)

    def compute_recovery_rate(self, model_names: Sequence[str]) -> BootstrapDistribution:
        """Return the percentage of outputs that recover from a corrupted prefix.

        Outputs that are too short to corrupt are excluded.
        """
        counts = np.zeros((len(self.dataset), 2))  # 100 * recovered, attempted.
        for name in model_names:
            arm = self.resolve_arm(name)
            results = check_prefix_recovery(self._runner, arm, self.dataset, self.get_outputs(name))
            counts += [(100 * result.has_recovered, 1) if result else (0, 0) for result in results]
        recovered, attempted = counts.sum(axis=0)
        resampled_sums = compute_resampled_sums(counts)
        return BootstrapDistribution(
            value=recovered / attempted,
            resampled_values=resampled_sums[:, 0] / resampled_sums[:, 1],
            sentence_count=len(counts),
        )


def compare_architectures(evaluator: ModelEvaluator) -> Table:
    yield "Architecture", "Parameters", "BLEU, greedy", "Beam 4", "Minutes"
    for name, variant in ARCHITECTURE_VARIANTS.items():
        model_names = variant.get_model_names(seed_count=1)
        model = evaluator.resolve_arm(model_names[0]).model
        greedy_bleu = evaluator.compute_bleu(model_names, beam_size=1).corpus_score
        beam_bleu = evaluator.compute_bleu(model_names, beam_size=4).corpus_score
        [training_minutes] = re.findall(r"([\d.]+) minutes", model.card.training)
        yield (
            f"`{name}`",
            f"{model.parameters / 1e6:.1f}M",
            format_score(greedy_bleu),
            format_score(beam_bleu),
            training_minutes,
        )


def compare_source_orders(evaluator: ModelEvaluator) -> Table:
    yield "Source", "BLEU", "By seed", "Gain"
    forward_names = FORWARD_SOURCE_VARIANT.get_model_names(evaluator.seed_count)
    forward_bleu = evaluator.compute_bleu(forward_names).corpus_score
    yield "In order", format_score(forward_bleu), evaluator.format_bleu_by_seed(forward_names), ""
    reversed_names = REVERSED_SOURCE_VARIANT.get_model_names(evaluator.seed_count)
    reversed_bleu = evaluator.compute_bleu(reversed_names).corpus_score
    yield (
        "Reversed",
        format_score(reversed_bleu),
        evaluator.format_bleu_by_seed(reversed_names),
        format_delta(reversed_bleu, forward_bleu),
    )


def compare_ensemble_with_members(evaluator: ModelEvaluator) -> Table:
    ensemble_header = f"Ensemble of {ENSEMBLE_MEMBER_COUNT}"
    yield "Beam", "One model", ensemble_header, "Gain", "Its gain over beam 1", "By seed"
    member_names = REVERSED_SOURCE_VARIANT.get_model_names(ENSEMBLE_MEMBER_COUNT)
    greedy_bleu = evaluator.compute_bleu([ENSEMBLE_NAME], beam_size=1).corpus_score
    for beam_size in ENSEMBLE_BEAM_SIZES:
        member_bleu = evaluator.compute_bleu(member_names, beam_size).corpus_score
        ensemble_bleu = evaluator.compute_bleu([ENSEMBLE_NAME], beam_size).corpus_score
        yield (
            beam_size,
            format_score(member_bleu),
            format_score(ensemble_bleu),
            format_delta(ensemble_bleu, member_bleu),
            format_delta(ensemble_bleu, greedy_bleu) if beam_size > 1 else "",
            evaluator.format_bleu_by_seed(member_names, beam_size),
        )


def compare_attention_by_length(evaluator: ModelEvaluator) -> Table:
    yield "Source words", "Sentences", "`gru`", "`rnnsearch`", "Gain"
    seed_count = evaluator.seed_count
    gru_statistics = evaluator.compute_bleu(GRU_VARIANT.get_model_names(seed_count))
    rnnsearch_statistics = evaluator.compute_bleu(RNNSEARCH_VARIANT.get_model_names(seed_count))
    word_counts = [len(source.split()) for source in evaluator.dataset.sources]
    for name, bucket in WORD_COUNT_BUCKETS.items():
        indices = np.flatnonzero(np.isin(word_counts, bucket))
        gru_bleu = gru_statistics.select_sentences(indices).corpus_score
        rnnsearch_bleu = rnnsearch_statistics.select_sentences(indices).corpus_score
        yield (
            name,
            len(indices),
            format_score(gru_bleu),
            format_score(rnnsearch_bleu),
            format_delta(rnnsearch_bleu, gru_bleu),
        )


def compare_input_policies(evaluator: ModelEvaluator) -> Table:
    yield "Regime", "BLEU", "By seed", "Gain", "Returns, %", "Gain"
    baseline_names = REVERSED_SOURCE_VARIANT.get_model_names(evaluator.seed_count)
    baseline_bleu = evaluator.compute_bleu(baseline_names).corpus_score
    baseline_recovery = evaluator.compute_recovery_rate(baseline_names)
    yield (
        "teacher-forcing",
        format_score(baseline_bleu),
        evaluator.format_bleu_by_seed(baseline_names),
        "",
        format_score(baseline_recovery),
        "",
    )
    for variant in INPUT_POLICY_VARIANTS:
        model_names = variant.get_model_names(evaluator.seed_count)
        bleu = evaluator.compute_bleu(model_names).corpus_score
        recovery = evaluator.compute_recovery_rate(model_names)
        yield (
            variant.name,
            format_score(bleu),
            evaluator.format_bleu_by_seed(model_names),
            format_delta(bleu, baseline_bleu),
            format_score(recovery),
            format_delta(recovery, baseline_recovery),
        )


def format_score(score: BootstrapDistribution) -> str:
    return format_estimate(score.estimate)


def format_delta(score: BootstrapDistribution, baseline: BootstrapDistribution) -> str:
    return format_estimate(score.estimate_delta(baseline), sign_option="+")


def format_estimate(estimate: Estimate, sign_option: str = "") -> str:
    margin = "" if estimate.high is None else f" ± {estimate.high - estimate.value:.1f}"
    return f"{estimate.value:{sign_option}.1f}{margin}"


class Study(NamedTuple):
    """A table, and the variants that must be trained for it."""

    build_table: Callable[[ModelEvaluator], Table]
    variants: list[RecipeVariant]
    seed_count: int | None = None  # None means the value of --seeds.


STUDIES = {
    "length": Study(compare_attention_by_length, [RNNSEARCH_VARIANT, GRU_VARIANT]),
    "regimes": Study(compare_input_policies, [*INPUT_POLICY_VARIANTS, REVERSED_SOURCE_VARIANT]),
    "architectures": Study(compare_architectures, [*ARCHITECTURE_VARIANTS.values()], seed_count=1),
    "reversal": Study(compare_source_orders, [FORWARD_SOURCE_VARIANT, REVERSED_SOURCE_VARIANT]),
    "ensemble": Study(
        compare_ensemble_with_members, [REVERSED_SOURCE_VARIANT], seed_count=ENSEMBLE_MEMBER_COUNT
    ),
}


def main() -> None:
    options = parse_arguments()
    sources = read_lines(options.data / f"test/multi30k.{SOURCE_LANGUAGE}")
    references = read_lines(options.data / f"test/multi30k.{TARGET_LANGUAGE}")
    studies = [STUDIES[name] for name in options.parts]
    variant_seed_counts = [
        (variant, study.seed_count or options.seeds)
        for study in studies
        for variant in study.variants
    ]
    zoo = train_and_export_variants(
        variant_seed_counts,
        overrides=options.set,
        data_directory=options.data,
        output_directory=options.out,
        job_count=options.jobs,
    )
    if "ensemble" in options.parts:
        write_ensemble(zoo / ENSEMBLE_NAME)

    with LocalClient(zoo=zoo, device="cpu", precision="float32") as client:
        dataset = AnalysisDataset.from_texts(sources, references)
        evaluator = ModelEvaluator(AnalysisRunner(client), dataset, options.seeds)
        for name in options.parts:
            print_table(name, STUDIES[name].build_table(evaluator))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=STUDIES)
    parser.add_argument(
        "--data", type=Path, required=True, help="directory with Multi30k in train/, dev/ and test/"
    )
    parser.add_argument(
        "--out", type=Path, default=Path("runs/findings"), help="model directory, for all parts"
    )
    parser.add_argument("--jobs", type=int, default=1, help="models to train in parallel")
    parser.add_argument("--seeds", type=int, default=3, help="models on each side of a comparison")
    add_recipe_override_argument(parser)
    return parser.parse_args()


def write_ensemble(directory: Path) -> None:
    """Define an equally weighted ensemble of the reversed-source models."""
    member_names = REVERSED_SOURCE_VARIANT.get_model_names(ENSEMBLE_MEMBER_COUNT)
    member_lines = "".join(f"{name} = 1\n" for name in member_names)
    directory.mkdir(exist_ok=True)
    (directory / "ensemble.toml").write_text(f"format_version = 1\n[members]\n{member_lines}")


def print_table(title: str, table: Table) -> None:
    header, *rows = table
    alignments = ["---"] + ["--:"] * (len(header) - 1)
    print(f"\n{title}\n")
    for row in header, alignments, *rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


if __name__ == "__main__":
    main()
