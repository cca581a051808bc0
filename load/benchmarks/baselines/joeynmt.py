"""Trains a recipe's Transformer in JoeyNMT, with the same pairs, tokenizer and batch size."""

import json
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

from sentencepiece import SentencePieceProcessor

from dragoman.zoo.training.config.recipe import Recipe
from dragoman.zoo.training.data.corpus import CorpusReader
from dragoman.zoo.training.data.tokenizer import SentencePieceTokenizer

LANGUAGES = ("src", "trg")  # JoeyNMT's file suffixes and configuration keys.


def measure_joeynmt_throughput(
    recipe: Recipe, corpus_reader: CorpusReader, tokenizer_path: Path, output_directory: Path
) -> tuple[float, int]:
    """Train on the recipe's first corpus, in the new directory `output_directory`.

    Returns:
        The last rate that JoeyNMT logs, in target tokens per second, and its parameter count.

    Raises:
        RuntimeError: If JoeyNMT logs no rate.
    """
    output_directory.mkdir()
    tokenizer: SentencePieceTokenizer = SentencePieceProcessor(model_file=str(tokenizer_path))
    texts_by_language = zip(*corpus_reader.read_pairs(recipe.corpora[0], Counter()), strict=True)
    for language, texts in zip(LANGUAGES, texts_by_language, strict=True):
        # Tokenized in advance, so that JoeyNMT does not spend time on it at each step.
        lines = [" ".join(pieces) + "\n" for pieces in tokenizer.encode(list(texts), out_type=str)]
        (output_directory / f"train.{language}").write_text("".join(lines), "utf-8")
        # JoeyNMT requires a validation set, although training ends before the first validation.
        (output_directory / f"dev.{language}").write_text(lines[0], "utf-8")
    regular_ids = range(tokenizer.eos_id() + 1, tokenizer.vocab_size())
    vocabulary = tokenizer.id_to_piece(list(regular_ids))
    (output_directory / "vocabulary").write_text("\n".join(vocabulary), "utf-8")
    (output_directory / "run.yaml").write_text(json.dumps(_build_config(recipe)))

    command = [sys.executable, "-m", "joeynmt", "train", "run.yaml", "--skip-test"]
    log = subprocess.run(command, cwd=output_directory, capture_output=True, text=True).stderr
    rates = re.findall(r"Tokens per Sec: +(\d+)", log)
    if not rates:
        raise RuntimeError(f"JoeyNMT did not train:\n{log}")
    parameter_count = int(re.findall(r"Total params: (\d+)", log)[0])
    return float(rates[-1]), parameter_count


def _build_config(recipe: Recipe) -> dict[str, object]:
    hyperparameters = recipe.model.hyperparameters
    stack_config = {
        "type": "transformer",
        "num_heads": hyperparameters["heads"],
        "hidden_size": hyperparameters["width"],
        "ff_size": hyperparameters["inner_width"],
        "embeddings": {"embedding_dim": hyperparameters["width"], "scale": True},
        "dropout": recipe.model.dropout,
        "layer_norm": "pre",
    }
    language_configs = {
        language: {"lang": language, "level": "word", "voc_file": "vocabulary"}
        for language in LANGUAGES
    }
    return {
        "name": "baseline",
        "model_dir": "model",
        "use_cuda": False,
        "data": {"train": "train", "dev": "dev", **language_configs},
        "testing": {},
        "training": {
            "optimizer": "adam",
            "learning_rate": 0.0005,
            "scheduling": "exponential",
            "normalization": "tokens",
            "label_smoothing": recipe.optimizer.label_smoothing,
            "clip_grad_norm": recipe.optimizer.clip_norm,
            "batch_type": "token",
            "batch_size": recipe.batches.pieces,
            "updates": recipe.schedule.steps,
            "logging_freq": recipe.validation.every,
            "validation_freq": 2 * recipe.schedule.steps,
        },
        "model": {
            "tied_embeddings": True,
            "tied_softmax": True,
            "encoder": stack_config | {"num_layers": hyperparameters["encoder_layers"]},
            "decoder": stack_config | {"num_layers": hyperparameters["decoder_layers"]},
        },
    }
