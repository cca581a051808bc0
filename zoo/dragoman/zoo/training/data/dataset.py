"""The tokenized training set, in flat arrays: four bytes per token, and no object per sentence."""

import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, chain
from random import Random
from typing import Self

import numpy as np
from numpy.typing import NDArray

from dragoman.arrays import Float32Array
from dragoman.errors import InvalidArgument
from dragoman.zoo.training.config.recipe import ParallelTextConfig, Recipe
from dragoman.zoo.training.data.augmentation import (
    FALLBACK_PLACEHOLDERS,
    PLACEHOLDERS,
    augment_pair,
)
from dragoman.zoo.training.data.corpus import CorpusReader
from dragoman.zoo.training.data.tokenizer import SentencePieceTokenizer

Int64Array = NDArray[np.int64]
PAIRS_PER_CHUNK = 20_000


class PackedSequences:
    """Token sequences of the given `lengths`, concatenated in `tokens`. Each ends with EOS."""

    def __init__(self, tokens: NDArray[np.int32], lengths: Int64Array) -> None:
        self.tokens = tokens
        self.lengths = lengths
        self._offsets = lengths.cumsum() - lengths

    @classmethod
    def from_texts(cls, texts: Sequence[str], tokenizer: SentencePieceTokenizer) -> Self:
        sequences = tokenizer.encode(list(texts), add_eos=True)  # A list is encoded on all cores.
        lengths = np.fromiter(map(len, sequences), np.int64)
        tokens = np.fromiter(chain.from_iterable(sequences), np.int32, count=lengths.sum())
        return cls(tokens, lengths)

    @classmethod
    def concatenate(cls, chunks: Sequence[Self]) -> Self:
        tokens = np.concatenate([chunk.tokens for chunk in chunks])
        lengths = np.concatenate([chunk.lengths for chunk in chunks])
        return cls(tokens, lengths)

    def select_by_mask(self, mask: NDArray[np.bool]) -> Self:
        """Return the sequences for which `mask` [sequences] is true."""
        return type(self)(self.tokens[mask.repeat(self.lengths)], self.lengths[mask])

    def build_padded_batch(self, indices: Int64Array, pad_id: int) -> Int64Array:
        """Return the sequences at `indices`, right-padded to [len(indices), their max length]."""
        lengths = self.lengths[indices, None]
        positions = np.arange(lengths.max())
        tokens = self.tokens.take(self._offsets[indices, None] + positions, mode="clip")
        return np.where(positions < lengths, tokens, pad_id).astype(np.int64)


@dataclass(frozen=True)
class TrainingDataset:
    """The pairs of one epoch, and a `description` of their corpora for the model card.

    `distillation_weights` [pairs] is 0 for each pair that is trained on its reference.
    """

    sources: PackedSequences
    targets: PackedSequences
    distillation_weights: Float32Array
    description: str

    def compute_checksum(self) -> int:
        return zlib.crc32(self.targets.tokens.data, zlib.crc32(self.sources.tokens.data))


def build_dataset(
    recipe: Recipe,
    corpus_reader: CorpusReader,
    tokenizer: SentencePieceTokenizer,
    log: Callable[[str], None],
) -> TrainingDataset:
    """Read, augment and tokenize the recipe's corpora, and `log` a summary of each.

    A corpus of weight n is included n times, and each copy is augmented independently. Pairs with
    a side longer than `batches.longest`, or than the corpus's `max_length`, are skipped.

    Raises:
        InvalidArgument: If a corpus is invalid, or if no pair remains.
    """
    rng = Random(recipe.seed)
    lacks_placeholders = tokenizer.unk_id() in tokenizer.piece_to_id(PLACEHOLDERS)
    placeholders = FALLBACK_PLACEHOLDERS if lacks_placeholders else PLACEHOLDERS
    source_chunks: list[PackedSequences] = []
    target_chunks: list[PackedSequences] = []
    weight_chunks: list[Float32Array] = []
    summaries: list[str] = []
    for corpus in recipe.corpora:
        pair_count = 0
        skip_counts = Counter[str]()
        max_length = min(recipe.batches.longest, corpus.max_length or recipe.batches.longest)
        pairs = corpus_reader.read_pairs(corpus, skip_counts)
        if corpus.sample_fraction:
            pairs = _sample_pairs(pairs, corpus.sample_fraction, rng, skip_counts)
        for chunk in batched(pairs, PAIRS_PER_CHUNK, strict=False):
            for copy_index in range(corpus.weight):
                augmented_pairs = [
                    augment_pair(pair, recipe.augmentation, rng, placeholders) for pair in chunk
                ]
                source_texts, target_texts = zip(*augmented_pairs, strict=True)
                sources = PackedSequences.from_texts(source_texts, tokenizer)
                targets = PackedSequences.from_texts(target_texts, tokenizer)
                is_kept = np.maximum(sources.lengths, targets.lengths) <= max_length
                source_chunks.append(sources.select_by_mask(is_kept))
                target_chunks.append(targets.select_by_mask(is_kept))
                weight_chunks.append(np.full(is_kept.sum(), corpus.distillation_weight, np.float32))
                if copy_index == 0:
                    pair_count += int(is_kept.sum())
                    skip_counts[f"over {max_length} pieces"] += int((~is_kept).sum())
        summary = format_corpus_summary(corpus, pair_count, skip_counts, corpus.weight)
        if corpus.distillation_weight:
            summary += (
                f"; distilled from the parent model with weight {corpus.distillation_weight:g}"
            )
        summaries.append(summary)
        log(summary)

    if not source_chunks:
        raise InvalidArgument("the sample has no pairs", "corpora.sample_fraction")
    sources = PackedSequences.concatenate(source_chunks)
    targets = PackedSequences.concatenate(target_chunks)
    if not len(sources.lengths):
        raise InvalidArgument(f"every pair has over {max_length} pieces", "batches.longest")
    epoch_summary = (
        f"An epoch has {len(targets.lengths):,} pairs, {len(targets.tokens):,} target pieces"
    )
    log(epoch_summary)
    description = ". ".join([*summaries, epoch_summary])
    return TrainingDataset(sources, targets, np.concatenate(weight_chunks), description)


def _sample_pairs(
    pairs: Iterable[tuple[str, str]], fraction: float, rng: Random, skip_counts: Counter[str]
) -> Iterator[tuple[str, str]]:
    """Yield each of `pairs` with probability `fraction`, and count the others in `skip_counts`."""
    for pair in pairs:
        if rng.random() < fraction:
            yield pair
        else:
            skip_counts["by random sampling"] += 1


def format_corpus_summary(
    config: ParallelTextConfig, pair_count: int, skip_counts: Counter[str], weight: int = 1
) -> str:
    """Return a line such as "train.tsv: 300 pairs; skipped 1 with an empty side"."""
    weight_text = f", taken {weight} times" if weight > 1 else ""
    skipped_text = "".join(
        f"; skipped {count:,} {reason}" for reason, count in skip_counts.items() if count
    )
    return f"{config}: {pair_count:,} pairs{weight_text}{skipped_text}"
