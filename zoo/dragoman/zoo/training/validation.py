"""Validation: the BLEU score of greedy translations, computed in float32."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from sacrebleu.metrics.bleu import BLEU
from torch import Tensor

from dragoman.bundle.manifest import MAX_SEQUENCE_TOKENS
from dragoman.zoo.architecture import Architecture
from dragoman.zoo.sequence_state import SequenceState
from dragoman.zoo.training.data.batching import split_into_batches
from dragoman.zoo.training.data.corpus import SentencePair
from dragoman.zoo.training.data.dataset import Int64Array, PackedSequences
from dragoman.zoo.training.data.tokenizer import SentencePieceTokenizer

# An output has at most MAX_LENGTH_RATIO * source length + MAX_LENGTH_OFFSET tokens.
MAX_LENGTH_RATIO = 2
MAX_LENGTH_OFFSET = 10


class Validator:
    """Translates the sources of a validation set, and scores them against its references."""

    def __init__(
        self, pairs: list[SentencePair], tokenizer: SentencePieceTokenizer, max_batch_tokens: int
    ) -> None:
        sources, references = zip(*pairs, strict=True)
        self._tokenizer = tokenizer
        self._max_batch_tokens = max_batch_tokens
        self._sources = PackedSequences.from_texts(sources, tokenizer)
        self._bleu = BLEU(references=[references], force=True)

    @property
    def bleu_signature(self) -> str:
        return str(self._bleu.get_signature())

    def compute_bleu(self, model: Architecture) -> float:
        return float(self._bleu.corpus_score(self.translate_sources(model), None).score)

    def translate_sources(self, model: Architecture) -> list[str]:
        """Return greedy translations in the order of the pairs. `model` ends in training mode."""
        lengths = self._sources.lengths.clip(max=MAX_SEQUENCE_TOKENS)
        longest_first = np.argsort(-lengths, kind="stable")
        batch_slices = split_into_batches(
            MAX_LENGTH_RATIO * lengths[longest_first], self._max_batch_tokens
        )
        batches = [longest_first[batch_slice] for batch_slice in batch_slices]
        translations = [""] * len(lengths)
        model.eval()
        with _parallelize_batches(model.embedding.weight.device) as map_batches:
            for batch_outputs in map_batches(partial(self._decode_batch, model), batches):
                for index, token_ids in batch_outputs.items():
                    translations[index] = self._tokenizer.decode(token_ids)
        model.train()
        return translations

    def _decode_batch(self, model: Architecture, indices: Int64Array) -> dict[int, list[int]]:
        """Return the output token ids of each source in `indices`."""
        device = model.embedding.weight.device
        padded_sources = self._sources.build_padded_batch(indices, self._tokenizer.pad_id())
        source = torch.tensor(padded_sources[:, :MAX_SEQUENCE_TOKENS], device=device)
        lengths = self._sources.lengths[indices].clip(max=MAX_SEQUENCE_TOKENS)
        outputs = decode_greedily(
            model, self._tokenizer, source, torch.tensor(lengths, device=device)
        )
        return {int(indices[row]): token_ids for row, token_ids in outputs.items()}


@contextmanager
def _parallelize_batches(device: torch.device) -> Iterator[Callable[..., Iterator[Any]]]:
    """Yield a `map` that on the CPU gives each batch one thread, instead of each operation all.

    A decoder step has many small operations. If each waited for every thread, one that another
    process had preempted would stall them all.
    """
    thread_count = torch.get_num_threads()
    if device.type != "cpu" or thread_count == 1:
        yield map
        return
    thread_pool = ThreadPoolExecutor(thread_count, initializer=torch.set_num_threads, initargs=(1,))
    try:
        yield thread_pool.map
    finally:
        thread_pool.shutdown(cancel_futures=True)
        torch.set_num_threads(thread_count)  # The initializer also changed the process's default.


@torch.no_grad()
def decode_greedily(
    model: Architecture, tokenizer: SentencePieceTokenizer, source: Tensor, source_lengths: Tensor
) -> dict[int, list[int]]:
    """Return the output token ids, with BOS and any EOS tokens, for each row of `source` [B, S].

    Whenever half of the rows have finished, decoding restarts from the prefixes of the others, so
    that a few long outputs do not keep the whole batch running.
    """
    device = source.device
    eos_id = tokenizer.eos_id()
    suppressed_ids = torch.tensor(
        [tokenizer.pad_id(), tokenizer.unk_id(), tokenizer.bos_id()], device=device
    )
    active_rows = torch.arange(len(source), device=device)
    prefix = torch.full((len(source), 1), tokenizer.bos_id(), device=device)
    outputs: dict[int, list[int]] = {}
    while len(active_rows):
        lengths = source_lengths[active_rows]
        max_lengths = MAX_LENGTH_RATIO * lengths + MAX_LENGTH_OFFSET
        max_lengths = max_lengths.clamp(max=MAX_SEQUENCE_TOKENS)
        sequence_state = SequenceState(lengths)
        model.encode(source[active_rows], sequence_state)
        is_finished = torch.zeros_like(active_rows, dtype=torch.bool)
        cached_length = 0
        while 2 * int(is_finished.sum()) < len(active_rows):
            positions = torch.arange(cached_length, prefix.shape[1], device=device)
            hidden_states = model.decode(prefix[:, cached_length:], positions, sequence_state)
            cached_length = prefix.shape[1]
            scores = model.compute_log_probabilities(hidden_states, sequence_state)[:, -1]
            next_ids = scores.index_fill(1, suppressed_ids, -torch.inf).argmax(1)
            prefix = torch.cat([prefix, next_ids.masked_fill(is_finished, eos_id)[:, None]], 1)
            is_finished |= (next_ids == eos_id) | (max_lengths < prefix.shape[1])
        finished_rows = active_rows[is_finished].tolist()
        outputs.update(zip(finished_rows, prefix[is_finished].tolist(), strict=True))
        active_rows = active_rows[~is_finished]
        prefix = prefix[~is_finished]
    return outputs
