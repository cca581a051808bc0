"""Measures the fraction of a model's cross-attention that typically goes to the source text.

The rest goes to the EOS token and the task prefix, and the fraction differs between models. The
adequacy check flags an output whose fraction is far below the typical one.
"""

from collections.abc import Sequence

import numpy as np

from dragoman.bundle.manifest import ATTENTION_OUTPUT, LOG_PROBABILITIES_OUTPUT
from dragoman.runtime.model import LoadedModel
from dragoman.runtime.step_runner import StepRunner, tokenize_sources

SENTENCE_COUNT = 64
MAX_SOURCE_TOKENS = 48
MAX_OUTPUT_TOKENS = 64


def measure_text_attention(model: LoadedModel, texts: Sequence[str]) -> float:
    """Return the median, over greedy translations of `texts`, of the mean fraction per token."""
    vocabulary = model.manifest.vocabulary
    task_prefix = model.manifest.languages[0].prefix
    task_prefix_tokens = model.bundle.source_tokenizer.encode_task_prefix(task_prefix)
    sample = texts[:: max(1, len(texts) // SENTENCE_COUNT)]
    source, source_lengths = tokenize_sources(
        model.bundle, task_prefix_tokens, sample, MAX_SOURCE_TOKENS
    )
    positions = np.arange(source_lengths.max())
    is_text = (positions >= len(task_prefix_tokens)) & (positions < source_lengths[:, None] - 1)

    runner = StepRunner(model, source, source_lengths, MAX_OUTPUT_TOKENS)
    tokens = np.full(len(source), vocabulary.start)
    is_running = np.ones(len(source), bool)
    attention_sums = np.zeros(len(source))
    token_counts = np.zeros(len(source))
    for _ in range(MAX_OUTPUT_TOKENS):
        outputs = runner.run_step(tokens, ATTENTION_OUTPUT)
        tokens = outputs[LOG_PROBABILITIES_OUTPUT].argmax(axis=1)
        is_running &= tokens != vocabulary.end
        if not is_running.any():
            break
        text_attention = np.where(is_text, outputs[ATTENTION_OUTPUT], 0).sum(axis=1)
        attention_sums[is_running] += text_attention[is_running]
        token_counts[is_running] += 1
    return round(float(np.median(attention_sums / np.maximum(token_counts, 1))), 3)
