"""The cases of the throughput benchmark."""

from typing import Any, NamedTuple

from load.benchmarks.backends import SCORING_WORKLOAD, SourceReferencePair, Workload


class BenchmarkCase(NamedTuple):
    """A workload and the shape of its input.

    Attributes:
        is_bulk: Whether all inputs are sent in one request, instead of one request each.
        words_per_input: If not 0, each input is this many words of running text from the start of
            a line, and has no reference.
    """

    name: str
    workload: Workload
    max_lines: int = 10_000
    is_bulk: bool = True
    words_per_input: int = 0

    @property
    def rows_per_input(self) -> int:
        return int((self.workload.ctranslate2_options or {}).get("beam_size", 1))

    def sample_pairs(
        self, pairs: list[SourceReferencePair], max_lines: int
    ) -> list[SourceReferencePair]:
        """Return this case's inputs: at most `max_lines`, evenly spaced over `pairs`."""
        # Imported lazily, because every backend process imports this module.
        from load.support.harness import sample_evenly

        indices = sample_evenly(list(range(len(pairs))), min(max_lines, self.max_lines))
        if not self.words_per_input:
            return [pairs[index] for index in indices]
        sources = [source for source, _ in pairs] * 2  # Doubled, so that an input can wrap around.
        sample = []
        for index in indices:
            words = " ".join(sources[index : index + self.words_per_input]).split()
            sample.append((" ".join(words[: self.words_per_input]), ""))
        return sample

    def group_into_requests(
        self, pairs: list[SourceReferencePair]
    ) -> list[list[SourceReferencePair]]:
        return [pairs] if self.is_bulk else [[pair] for pair in pairs]


def build_beam_workload(beam_size: int) -> Workload:
    return Workload({"beam": {"size": beam_size}}, {"beam_size": beam_size})


def build_sampling_workload(sample_options: dict[str, Any], **ctranslate2_options: Any) -> Workload:
    return Workload(
        {"sample": {"seed": 0, **sample_options}},
        {"beam_size": 1, "sampling_topk": 0, **ctranslate2_options},
    )


BEAM_4_WORKLOAD = build_beam_workload(4)
UNSPLIT_WORKLOAD = BEAM_4_WORKLOAD._replace(is_split=False)
GREEDY_WORKLOAD = Workload({"greedy": {}}, {"beam_size": 1})
SAMPLING_WORKLOAD = build_sampling_workload({})
TOP_K_WORKLOAD = build_sampling_workload({"top_k": 10}, sampling_topk=10)
TOP_P_WORKLOAD = build_sampling_workload({"top_p": 0.9}, sampling_topp=0.9)
NO_REPEAT_OPTIONS = {"no_repeat_ngram_size": 3, "repetition_penalty": 1.2}
NO_REPEAT_WORKLOAD = Workload(
    {"constraints": NO_REPEAT_OPTIONS}, {"beam_size": 4, **NO_REPEAT_OPTIONS}
)
# CTranslate2 has no equivalent of these.
REQUIRED_WORD_WORKLOAD = Workload({"constraints": {"required": ["auch"]}}, is_split=False)
DIVERSE_BEAM_WORKLOAD = Workload({"beam": {"size": 8, "groups": 4}})
MBR_WORKLOAD = Workload({"mbr": {"sample": {"seed": 0}}})
EXACT_WORKLOAD = Workload({"exact": {}})

# The only case that the PyTorch, stream and concurrent-client backends run.
PRIMARY_CASE = BenchmarkCase("Beam 4, bulk", BEAM_4_WORKLOAD)
BENCHMARK_CASES = (
    PRIMARY_CASE,
    BenchmarkCase("Beam 4, one at a time", BEAM_4_WORKLOAD, max_lines=150, is_bulk=False),
    BenchmarkCase("Greedy, bulk", GREEDY_WORKLOAD),
    BenchmarkCase("Beam 4, 5 words, bulk", BEAM_4_WORKLOAD, max_lines=1000, words_per_input=5),
    BenchmarkCase(
        "Beam 4, 5 words, one at a time",
        BEAM_4_WORKLOAD,
        max_lines=150,
        is_bulk=False,
        words_per_input=5,
    ),
    BenchmarkCase("Beam 4, 70 words, bulk", UNSPLIT_WORKLOAD, max_lines=100, words_per_input=70),
    BenchmarkCase("Beam 12, bulk", build_beam_workload(12), max_lines=150),
    BenchmarkCase("Beam 100, bulk", build_beam_workload(100), max_lines=20),
    BenchmarkCase("Sampling, bulk", SAMPLING_WORKLOAD, max_lines=1000),
    BenchmarkCase("Sampling, top-k 10, bulk", TOP_K_WORKLOAD, max_lines=1000),
    BenchmarkCase("Sampling, top-p 0.9, bulk", TOP_P_WORKLOAD, max_lines=300),
    BenchmarkCase("Sampling, one at a time", SAMPLING_WORKLOAD, max_lines=150, is_bulk=False),
    BenchmarkCase("Scoring, bulk", SCORING_WORKLOAD),
    BenchmarkCase("Scoring, one at a time", SCORING_WORKLOAD, max_lines=500, is_bulk=False),
    BenchmarkCase("Beam 4, no repeats, bulk", NO_REPEAT_WORKLOAD, max_lines=500),
    BenchmarkCase("Beam 10, a required word, bulk", REQUIRED_WORD_WORKLOAD, max_lines=150),
    BenchmarkCase("Beam 8 in 4 groups, bulk", DIVERSE_BEAM_WORKLOAD, max_lines=300),
    BenchmarkCase("MBR of 32 samples, bulk", MBR_WORKLOAD, max_lines=100),
    BenchmarkCase("Exact, bulk", EXACT_WORKLOAD, max_lines=30),
)
