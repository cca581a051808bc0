"""The table from a plan stage's `operator_name` to the CPU operator that runs it."""

from collections.abc import Callable
from functools import partial
from typing import Any

from dragoman.runtime.cpu.kernels import cached_attention, linear, recurrent
from dragoman.runtime.cpu.kernels.encoder_attention import compute_encoder_attention
from dragoman.runtime.cpu.kernels.gather import gather_rows
from dragoman.runtime.cpu.kernels.shortlist import compute_approximate_shortlist

# Takes a node's attributes as keyword arguments, and returns its operator.
type OperatorFactory = Callable[..., Callable[..., Any]]


def _create_factory(operator: Callable[..., Any]) -> OperatorFactory:
    return lambda **attributes: partial(operator, **attributes)


OPERATOR_FACTORIES: dict[str, OperatorFactory] = {
    # The ONNX functions of functions.onnxtxt. Bundles store these names and the attribute `heads`,
    # so they cannot change.
    "Store": _create_factory(cached_attention.store_rows),
    "DotAttention": _create_factory(cached_attention.compute_dot_attention),
    "AdditiveAttention": _create_factory(cached_attention.compute_additive_attention),
    "CoveredAttention": _create_factory(cached_attention.compute_coverage_attention),
    "DotWeights": _create_factory(cached_attention.compute_dot_attention_weights),
    "AdditiveWeights": _create_factory(cached_attention.compute_additive_attention_weights),
    "SourceAttention": _create_factory(compute_encoder_attention),
    # The operators that CPU lowering introduces. Only the plan cache stores these names.
    "GatherRows": _create_factory(gather_rows),
    "Normalize": _create_factory(linear.normalize_rows),
    "Scale": _create_factory(linear.scale_columns),
    "MatMul": linear.MatMulOperator,
    "Epilogue": _create_factory(linear.apply_epilogue),
    "Shortlist": _create_factory(compute_approximate_shortlist),
    "LSTMCell": _create_factory(recurrent.compute_lstm_cell),
    "LSTMScan": recurrent.LSTMScan,
    "GRUScan": recurrent.GRUScan,
}
