"""LSTM and GRU layers: the decoder's single step, and the encoder's scan over a source."""

from abc import ABC, abstractmethod

import numpy as np

from dragoman.arrays import Float32Array, Int64Array
from dragoman.jit.decorators import vector_kernel
from dragoman.jit.simd import f32, sigmoid, tanh
from dragoman.runtime.cpu.graph_capture import EagerDispatcher
from dragoman.runtime.cpu.kernels.linear import MatMulOperator, apply_epilogue

# The gates are in ONNX's order.
LSTM_GATE_COUNT = 4
LSTM_INPUT_GATE, LSTM_OUTPUT_GATE, LSTM_FORGET_GATE, LSTM_CANDIDATE = range(LSTM_GATE_COUNT)
GRU_GATE_COUNT = 3
GRU_UPDATE_GATE, GRU_RESET_GATE, GRU_CANDIDATE = range(GRU_GATE_COUNT)


class _RecurrentScan(ABC):
    """Runs a recurrent layer over whole sources, from a zero state.

    The arguments are those of the `MatMulOperator` of the recurrent weights.
    """

    gate_count: int
    state_count: int  # The first state is the hidden state, which is also the output.

    def __init__(self, graph: bytes, column_count: int, quantization_levels: int) -> None:
        self._recurrent_matmul = MatMulOperator(graph, column_count, quantization_levels)

    def __call__(
        self,
        dispatcher: EagerDispatcher,
        input_gates: Float32Array,
        lengths: Int64Array,
        column_parameters: Float32Array,
    ) -> tuple[Float32Array, ...]:
        """Scan `input_gates` [time, batch, gates * hidden], the input's term of the gates.

        Returns:
            The outputs of the ONNX operator: all hidden states [time, 1, batch, hidden], and each
            final state [1, batch, hidden].
        """
        step_count, row_count, gate_width = input_gates.shape
        state_shape = (1, row_count, gate_width // self.gate_count)
        outputs = dispatcher.allocate_array((step_count, *state_shape))
        final_states = [dispatcher.allocate_array(state_shape) for _ in range(self.state_count)]
        states = [state[0] for state in final_states]
        # The scan's calls depend on the values in `lengths`, so they cannot be captured one by one.
        dispatcher.call_python(
            self._run_scan, input_gates, lengths, column_parameters, outputs[:, 0], states
        )
        return outputs, *final_states

    def _run_scan(
        self,
        input_gates: Float32Array,
        lengths: Int64Array,
        column_parameters: Float32Array,
        outputs: Float32Array,
        states: list[Float32Array],
    ) -> None:
        for state in states:
            state[:] = 0
        time_steps = np.arange(len(input_gates))
        # Each time step skips the trailing rows whose sources have all ended.
        max_trailing_lengths = np.maximum.accumulate(lengths[::-1])
        active_row_counts = (max_trailing_lengths[:, None] > time_steps).sum(axis=0)
        for time_step, row_count in enumerate(active_row_counts.tolist()):
            if row_count == 0:
                break
            step_gates = input_gates[time_step, :row_count]
            self._run_step(step_gates, column_parameters, states, lengths, time_step)
            outputs[time_step, :row_count] = states[0][:row_count]
        outputs[time_steps[:, None] >= lengths] = 0

    def _compute_gates(
        self, hidden: Float32Array, column_parameters: Float32Array, input_gates: Float32Array
    ) -> Float32Array:
        """Return the preactivations `hidden @ recurrent weights + input_gates`."""
        dispatcher = EagerDispatcher()
        matmul_outputs = self._recurrent_matmul(dispatcher, hidden)
        return apply_epilogue(dispatcher, *matmul_outputs, column_parameters, input_gates)[0]

    @abstractmethod
    def _run_step(
        self,
        input_gates: Float32Array,
        column_parameters: Float32Array,
        states: list[Float32Array],
        lengths: Int64Array,
        time_step: int,
    ) -> None:
        """Update `states` in place, for the rows of `input_gates` whose sources have not ended."""


class LSTMScan(_RecurrentScan):
    gate_count = LSTM_GATE_COUNT
    state_count = 2

    def _run_step(
        self,
        input_gates: Float32Array,
        column_parameters: Float32Array,
        states: list[Float32Array],
        lengths: Int64Array,
        time_step: int,
    ) -> None:
        hidden, cell = states
        gates = self._compute_gates(hidden[: len(input_gates)], column_parameters, input_gates)
        _update_lstm_state(gates, cell, hidden, cell, lengths, time_step)


class GRUScan(_RecurrentScan):
    """A GRU that applies its reset gate before the matmul, and so needs two matmuls per step."""

    gate_count = GRU_GATE_COUNT
    state_count = 1

    def _run_step(
        self,
        input_gates: Float32Array,
        column_parameters: Float32Array,
        states: list[Float32Array],
        lengths: Int64Array,
        time_step: int,
    ) -> None:
        hidden = states[0][: len(input_gates)]
        gates = self._compute_gates(hidden, column_parameters, input_gates)
        reset_hidden = np.empty_like(hidden)
        _apply_gru_reset_gate(gates, hidden, reset_hidden)
        gates_after_reset = self._compute_gates(reset_hidden, column_parameters, input_gates)
        _update_gru_state(gates, gates_after_reset, hidden, lengths, time_step)


def compute_lstm_cell(
    dispatcher: EagerDispatcher, gates: Float32Array, cell_state: Float32Array
) -> tuple[Float32Array, Float32Array]:
    """Return the next hidden and cell states [1, rows, size] for `gates` [1, rows, 4 * size]."""
    next_hidden = dispatcher.allocate_array(cell_state.shape)
    next_cell = dispatcher.allocate_array(cell_state.shape)
    states = (cell_state[0], next_hidden[0], next_cell[0])
    # Every row is treated as the first step of a sequence of length 1.
    lengths = np.ones(cell_state.shape[1], np.int32)
    time_step = 0
    dispatcher.call_kernel(_update_lstm_state, gates[0], *states, lengths, time_step)
    return next_hidden, next_cell


@vector_kernel
def _update_lstm_state(
    gates: Float32Array,
    cell: Float32Array,
    next_hidden: Float32Array,
    next_cell: Float32Array,
    lengths: Int64Array,
    time_step: int,
) -> None:
    hidden_size = cell.shape[1]
    cell_buffer = np.empty(hidden_size, f32)  # A separate buffer, as `next_cell` may alias `cell`.
    for row in range(len(gates)):
        if time_step < lengths[row]:
            row_gates = gates[row].reshape(LSTM_GATE_COUNT, hidden_size)
            for i in range(hidden_size):
                retained_cell = sigmoid(row_gates[LSTM_FORGET_GATE, i]) * cell[row, i]
                input_gate = sigmoid(row_gates[LSTM_INPUT_GATE, i])
                cell_buffer[i] = retained_cell + input_gate * tanh(row_gates[LSTM_CANDIDATE, i])
            for i in range(hidden_size):
                cell_value = cell_buffer[i]
                hidden_value = sigmoid(row_gates[LSTM_OUTPUT_GATE, i]) * tanh(cell_buffer[i])
                next_cell[row, i] = cell_value
                next_hidden[row, i] = hidden_value


@vector_kernel
def _apply_gru_reset_gate(
    gates: Float32Array, hidden: Float32Array, reset_hidden: Float32Array
) -> None:
    for row in range(len(gates)):
        row_gates = gates[row].reshape(GRU_GATE_COUNT, -1)
        for i in range(hidden.shape[1]):
            reset_hidden[row, i] = sigmoid(row_gates[GRU_RESET_GATE, i]) * hidden[row, i]


@vector_kernel
def _update_gru_state(
    gates: Float32Array,
    gates_after_reset: Float32Array,
    hidden: Float32Array,
    lengths: Int64Array,
    time_step: int,
) -> None:
    for row in range(len(gates)):
        if time_step < lengths[row]:
            row_gates = gates[row].reshape(GRU_GATE_COUNT, -1)
            row_gates_after_reset = gates_after_reset[row].reshape(GRU_GATE_COUNT, -1)
            for i in range(hidden.shape[1]):
                candidate = tanh(row_gates_after_reset[GRU_CANDIDATE, i])
                update_gate = sigmoid(row_gates[GRU_UPDATE_GATE, i])
                hidden[row, i] = candidate + update_gate * (hidden[row, i] - candidate)
