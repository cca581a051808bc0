"""Print the line numbers of the pairs in a parallel corpus that are unsuitable for training.

A pair is flagged if its target omits, hallucinates or copies text. The output is a file for a
recipe's `exclude`. The lexicon that scores the pairs is estimated from the corpus itself.
"""

import argparse
from collections import Counter
from pathlib import Path

from dragoman.text.quality.adequacy import compute_lexical_risk
from dragoman.text.quality.flags import QualityFlag, compute_translation_flags
from dragoman.zoo.training.config.recipe import ParallelTextConfig
from dragoman.zoo.training.data.corpus import CorpusReader
from dragoman.zoo.training.data.lexicon import estimate_lexicon

# Far below the server's flag threshold: keeping a bad pair costs more than dropping a good one.
DEFAULT_MAX_RISK = 0.4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", required=True, help="source file, one sentence per line")
    parser.add_argument("--target", required=True, help="target file, aligned with --source")
    parser.add_argument(
        "--max-risk",
        type=float,
        default=DEFAULT_MAX_RISK,
        help="flag the pairs whose lexical risk is at least this value",
    )
    options = parser.parse_args()

    corpus = ParallelTextConfig(source=options.source, target=options.target)
    reader = CorpusReader(Path())
    lexicon = estimate_lexicon(reader.read_pairs(corpus, Counter()))
    skipped_counts = Counter[str]()
    for pair_count, (source, target) in enumerate(reader.read_pairs(corpus, skipped_counts), 1):
        is_copied = QualityFlag.UNTRANSLATED in compute_translation_flags(source, target)
        if is_copied or compute_lexical_risk(lexicon, source, target) >= options.max_risk:
            line_number = pair_count + skipped_counts.total()
            print(line_number)


if __name__ == "__main__":
    main()
