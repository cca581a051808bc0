"""The results of decoding one sequence."""

from collections.abc import Sequence
from typing import NamedTuple


class Hypothesis(NamedTuple):
    """One output sequence. The last five fields are empty unless the DecodeRequest enables them.

    Attributes:
        tokens: The output token ids, without BOS and EOS.
        log_probability: The model's log-probability of `tokens` and EOS.
        score: The value by which the search ranked the hypothesis.
        is_truncated: Whether EOS was forced at `max_length`, and was not the model's top token.
        unmet_constraints: The names of the violated constraints, such as "required[0]".
        token_log_probabilities: [tokens + 1]. The log-probability of each token, and of EOS.
        alignment: [tokens]. The index of the most attended source token, and its weight.
        eos_log_probabilities: [tokens + 1]. The log-probability of EOS at each position.
        attention: [tokens + 1, source text tokens + 1], flattened. The attention weights.
        coverage: [source text tokens]. The attention weights, summed over `tokens`.
    """

    tokens: list[int]
    log_probability: float
    score: float
    is_truncated: bool
    unmet_constraints: Sequence[str] = ()
    token_log_probabilities: Sequence[float] = ()
    alignment: Sequence[tuple[int, float]] = ()
    eos_log_probabilities: Sequence[float] = ()
    attention: Sequence[float] = ()
    coverage: Sequence[float] = ()


class DecodeResult(NamedTuple):
    """The hypotheses of one sequence.

    Attributes:
        hypotheses: Best first. Samples are in draw order, and forced targets in request order.
        expansion_count: Exact search only: how much of `max_expansions` it used.
        is_proved_optimal: Exact search only: whether it ruled out every better output.
    """

    hypotheses: list[Hypothesis]
    expansion_count: int | None = None
    is_proved_optimal: bool | None = None
