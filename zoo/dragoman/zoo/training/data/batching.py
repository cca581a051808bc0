"""Token-based batching of pairs of similar length."""

import numpy as np

from dragoman.zoo.training.data.dataset import Int64Array, TrainingDataset


def split_into_batches(sorted_lengths: Int64Array, max_batch_tokens: int) -> list[slice]:
    """Split the descending `sorted_lengths` into slices of at most `max_batch_tokens`.

    The limit includes padding. A longer sequence gets a slice of its own.
    """
    batch_slices = []
    start = 0
    while start < len(sorted_lengths):
        batch_size = max(1, max_batch_tokens // int(sorted_lengths[start]))
        batch_slices.append(slice(start, start + batch_size))
        start += batch_size
    return batch_slices


class BatchSampler:
    """Maps each step to a batch, which depends only on `seed`, so resuming needs no saved state."""

    def __init__(self, dataset: TrainingDataset, max_batch_tokens: int, seed: int) -> None:
        # A pair's length is that of its longer side, including BOS and EOS.
        self._pair_lengths = 1 + np.maximum(dataset.sources.lengths, dataset.targets.lengths)
        self._batch_slices = split_into_batches(np.sort(self._pair_lengths)[::-1], max_batch_tokens)
        self._seed = seed
        self._epoch: int | None = None
        self._batches: list[Int64Array] = []

    def __len__(self) -> int:
        """Return the number of batches in an epoch."""
        return len(self._batch_slices)

    def get_batch_indices(self, step: int) -> Int64Array:
        """Return the dataset indices of the pairs in the batch of `step`."""
        epoch, batch_index = divmod(step, len(self))
        if epoch != self._epoch:
            self._batches = self._shuffle_batches(epoch)
            self._epoch = epoch
        return self._batches[batch_index]

    def _shuffle_batches(self, epoch: int) -> list[Int64Array]:
        rng = np.random.default_rng([self._seed, epoch])
        tie_breakers = rng.random(len(self._pair_lengths))
        longest_first = np.argsort(tie_breakers - self._pair_lengths)
        return [longest_first[self._batch_slices[index]] for index in rng.permutation(len(self))]
