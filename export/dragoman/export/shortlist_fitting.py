"""Fits the shortlist projection: a low-rank approximation of the output layer.

The decoder's hidden states, here called features, lie close to a subspace. After whitening by
their covariance, the output layer's top singular vectors are the directions that change the logits
most. The approximate logits are

    (features @ down + down_bias) @ up @ output weights + bias

where `down` is [D, rank], `down_bias` is [rank], `up` is [rank, D], and `bias` is [V].
"""

from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dragoman.arrays import Float32Array
from dragoman.bundle.manifest import FEATURES_OUTPUT, LOG_PROBABILITIES_OUTPUT
from dragoman.runtime.cpu.kernels.shortlist import compute_min_candidate_count
from dragoman.runtime.model import LoadedModel
from dragoman.runtime.step_runner import StepRunner, tokenize_sources
from dragoman.zoo.architecture import Architecture

ENGLISH_SAMPLE_PATH = Path(__file__).with_name("english.txt")
# The numbers of translations that are sampled for the fit.
MAX_SAMPLES_PER_LANGUAGE = 320
MIN_SAMPLES_PER_LANGUAGE = 100
MAX_TOTAL_SAMPLES = 1000
MAX_SAMPLE_TOKENS = 32  # Sources and translations are truncated to this length.
HELD_OUT_INTERVAL = 5  # Every nth text is held out, to test the fit.
FIT_SAMPLES_PER_TEST_SAMPLE = 3
# Ridge regularization: mean variance / REGULARIZATION_DIVISOR is added to the covariance's
# diagonal, for sources that are unlike the `texts` of the fit.
REGULARIZATION_DIVISOR = 100
CANDIDATE_RANKS = range(64, 1024, 32)
# The probability mass of the TOP_TOKEN_COUNT most probable tokens that the shortlist may miss, on
# average per step, in the worst target language.
MAX_MISSED_PROBABILITY = 0.0015
TOP_TOKEN_COUNT = 4
# With a smaller vocabulary, the output layer takes too little of a step's time to matter.
MIN_SHORTLIST_VOCABULARY_SIZE = 2048


def fit_shortlist_projection(
    torch_model: Architecture, loaded_model: LoadedModel, texts: Sequence[str]
) -> dict[str, Float32Array]:
    """Fit the approximation of the lowest rank that meets MAX_MISSED_PROBABILITY.

    Args:
        torch_model: Provides the output layer.
        loaded_model: The same model, which samples translations of `texts`.
        texts: Source sentences.

    Returns:
        The tensors by name. It is empty if no rank is both accurate enough and low enough to save
        time, or if there are too many target languages to sample.
    """
    task_prefixes = list(dict.fromkeys(pair.prefix for pair in loaded_model.manifest.languages))
    sample_count = min(MAX_SAMPLES_PER_LANGUAGE, MAX_TOTAL_SAMPLES // len(task_prefixes))
    if sample_count < MIN_SAMPLES_PER_LANGUAGE:
        return {}
    test_sample_count = sample_count // FIT_SAMPLES_PER_TEST_SAMPLE + 1
    fit_texts = [text for index, text in enumerate(texts) if index % HELD_OUT_INTERVAL]
    test_texts = texts[::HELD_OUT_INTERVAL]
    fit_features = torch.cat(
        [
            _sample_features(loaded_model, prefix, fit_texts, sample_count)
            for prefix in task_prefixes
        ]
    )
    test_features = [
        _sample_features(loaded_model, prefix, test_texts, test_sample_count)
        for prefix in task_prefixes
    ]

    d_model = torch_model.width
    with torch.no_grad():
        bias = torch_model.compute_logits(torch.zeros(1, d_model))[0]
        weights = torch_model.compute_logits(torch.eye(d_model)) - bias  # [D, V]
    weights -= weights.mean(1, keepdim=True)  # As the runtime does. Softmax is invariant to it.
    exact_top_tokens = [
        (features @ weights + bias).softmax(1).topk(TOP_TOKEN_COUNT) for features in test_features
    ]

    mean = fit_features.mean(0)
    covariance = fit_features.T.cov()
    regularization = covariance.diag().mean() / REGULARIZATION_DIVISOR * torch.eye(d_model)
    variances, principal_axes = torch.linalg.eigh(covariance + regularization)
    whitening = principal_axes / variances.sqrt()
    unwhitening = principal_axes * variances.sqrt()
    whitened_weights = unwhitening.T @ weights
    singular_vectors = torch.linalg.eigh(whitened_weights @ whitened_weights.T).eigenvectors.flip(1)

    for rank in CANDIDATE_RANKS:
        if rank >= d_model // 2:
            break
        basis = singular_vectors[:, :rank]
        down = whitening @ basis
        down_bias = -mean @ down
        up = (unwhitening @ basis).T
        reduced_weights = up @ weights
        # The discarded directions act as noise in a logit. That raises the log of the token's
        # expected probability by half of the noise's variance.
        noise_variances = whitened_weights.square().sum(0) - reduced_weights.square().sum(0)
        logit_bias = mean @ weights + bias + noise_variances / 2
        approximate_logits = (
            (features @ down + down_bias) @ reduced_weights + logit_bias
            for features in test_features
        )
        missed_probability = max(
            map(_measure_missed_probability, approximate_logits, exact_top_tokens, strict=True)
        )
        if missed_probability <= MAX_MISSED_PROBABILITY:
            tensors = {"down": down, "down_bias": down_bias, "up": up, "bias": logit_bias}
            return {name: tensor.contiguous().numpy() for name, tensor in tensors.items()}
    return {}


def _measure_missed_probability(
    approximate_logits: Tensor, exact_top_tokens: torch.return_types.topk
) -> float:
    """Return the mean probability mass of the `exact_top_tokens` that are not in the shortlist."""
    candidate_count = compute_min_candidate_count(approximate_logits.shape[1])
    threshold = approximate_logits.topk(candidate_count).values[:, -1:]
    is_missed = approximate_logits.gather(1, exact_top_tokens.indices) < threshold
    return float(torch.where(is_missed, exact_top_tokens.values, 0).sum(1).mean())


def _sample_features(
    model: LoadedModel, task_prefix: str, texts: Sequence[str], sample_count: int
) -> Tensor:
    """Sample `sample_count` translations of `texts`, and return the features [tokens, D]."""
    vocabulary = model.manifest.vocabulary
    rng = np.random.default_rng(0)
    task_prefix_tokens = model.bundle.source_tokenizer.encode_task_prefix(task_prefix)
    source_texts = islice(cycle(texts), sample_count)
    source, source_lengths = tokenize_sources(
        model.bundle, task_prefix_tokens, source_texts, MAX_SAMPLE_TOKENS
    )
    runner = StepRunner(model, source, source_lengths, MAX_SAMPLE_TOKENS)
    tokens = np.full(sample_count, vocabulary.start)
    features_by_step: list[Float32Array] = []
    while len(tokens) and len(features_by_step) < MAX_SAMPLE_TOKENS:
        outputs = runner.run_step(tokens, FEATURES_OUTPUT)
        features_by_step.append(outputs[FEATURES_OUTPUT].copy())
        cumulative = np.exp(outputs[LOG_PROBABILITIES_OUTPUT]).cumsum(1)
        thresholds = rng.random((len(cumulative), 1), np.float32) * cumulative[:, -1:]
        tokens = (cumulative < thresholds).sum(1)
        is_running = tokens != vocabulary.end
        runner.keep_rows(is_running)
        tokens = tokens[is_running]
    return torch.from_numpy(np.concatenate(features_by_step))
