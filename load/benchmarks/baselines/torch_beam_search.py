"""Batched, incremental beam search for a recurrent model, in plain PyTorch and float32."""

import torch
from torch import Tensor, nn

from dragoman.bundle.manifest import Vocabulary
from dragoman.zoo.architecture import Architecture
from dragoman.zoo.sequence_state import SequenceState


class BeamSequenceState(SequenceState):
    """State for decoding tokens of shape [batch, beam], so that a beam shares its encoder output.

    The LSTM states have batch * beam rows.
    """

    def run_decoder_lstm(self, lstm: nn.LSTM, y: Tensor) -> Tensor:
        inputs = y.flatten(0, 1)[:, None]  # [batch * beam, 1, features]
        outputs, self.lstm_states[lstm] = lstm(inputs, self.lstm_states[lstm])
        outputs_by_sentence: Tensor = outputs.view(*y.shape[:2], -1)
        return outputs_by_sentence

    def reorder_lstm_states(self, row_indices: Tensor) -> None:
        for lstm, (hidden, cell) in self.lstm_states.items():
            self.lstm_states[lstm] = hidden[:, row_indices], cell[:, row_indices]

    def select_sources(self, batch_indices: Tensor) -> None:
        self.source_lengths = self.source_lengths[batch_indices]
        self.source_key_values = {
            layer: key_values[batch_indices] for layer, key_values in self.source_key_values.items()
        }


@torch.inference_mode()
def run_beam_search(
    model: Architecture, vocabulary: Vocabulary, sources: list[list[int]], beam_size: int
) -> list[list[int]]:
    """Return the best output ids for each source, without BOS and EOS.

    The length limit, the length normalization and the stopping rule are Dragoman's defaults. A
    sentence leaves the batch when it has `beam_size` finished hypotheses.
    """
    state = BeamSequenceState(torch.tensor([len(source) for source in sources]))
    source_ids = nn.utils.rnn.pad_sequence(
        [torch.tensor(source) for source in sources], batch_first=True, padding_value=vocabulary.pad
    )
    model.encode(source_ids, state)
    active_indices = torch.arange(len(sources))  # [batch], into `sources`.
    state.reorder_lstm_states(active_indices.repeat_interleave(beam_size))
    prefixes = torch.full((len(sources), beam_size, 1), vocabulary.start)  # [batch, beam, length]
    # [batch, beam]. Only one hypothesis is live at first, so that the beam has no duplicates.
    scores = torch.tensor([0] + [-torch.inf] * (beam_size - 1)).repeat(len(sources), 1)
    finished: list[list[tuple[float, list[int]]]] = [[] for _ in sources]

    while len(active_indices):
        length = prefixes.shape[2]
        hidden = model.decode(prefixes[:, :, -1], torch.tensor(length - 1), state)
        log_probabilities = model.compute_log_probabilities(hidden, state)  # [batch, beam, vocab]
        log_probabilities[:, :, vocabulary.never_written] = -torch.inf
        is_at_max_length = length > 2 * state.source_lengths + 10
        if is_at_max_length.any():
            log_probabilities[is_at_max_length, :, vocabulary.end + 1 :] = -torch.inf

        # At most `beam_size` candidates are EOS, so twice as many always refill the beam.
        all_scores = (scores[:, :, None] + log_probabilities).flatten(1)
        candidate_scores, flat_indices = all_scores.topk(2 * beam_size)
        parents = flat_indices // vocabulary.size
        tokens = flat_indices % vocabulary.size
        is_eos = tokens == vocabulary.end
        for row, rank in is_eos[:, :beam_size].nonzero().tolist():
            output_ids = prefixes[row, parents[row, rank], 1:].tolist()
            normalized_score = candidate_scores[row, rank].item() / length
            finished[active_indices[row]].append((normalized_score, output_ids))

        is_unfinished = [len(finished[index]) < beam_size for index in active_indices.tolist()]
        [kept_rows] = torch.tensor(is_unfinished).nonzero().T
        if len(kept_rows) < len(active_indices):
            state.select_sources(kept_rows)
        ranks = is_eos[kept_rows].int().argsort(stable=True)[:, :beam_size]  # The best non-EOS.
        scores = candidate_scores[kept_rows].gather(1, ranks)
        parents = parents[kept_rows].gather(1, ranks)
        tokens = tokens[kept_rows].gather(1, ranks)
        prefixes = torch.cat([prefixes[kept_rows[:, None], parents], tokens[:, :, None]], dim=2)
        state.reorder_lstm_states((kept_rows[:, None] * beam_size + parents).flatten())
        active_indices = active_indices[kept_rows]
    return [max(hypotheses)[1] for hypotheses in finished]
