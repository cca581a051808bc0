"""A whole training run, from its recipe to the files in its run directory."""

import json
import zlib
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

import torch
from sentencepiece import SentencePieceProcessor

from dragoman.bundle.lexicon import Lexicon
from dragoman.bundle.manifest import CHECKPOINT_FILENAME
from dragoman.errors import InvalidArgument
from dragoman.zoo.architecture import Architecture
from dragoman.zoo.training.config.recipe import Recipe
from dragoman.zoo.training.data.corpus import CorpusReader
from dragoman.zoo.training.data.dataset import build_dataset, format_corpus_summary
from dragoman.zoo.training.data.tokenizer import SentencePieceTokenizer, load_or_train_tokenizer
from dragoman.zoo.training.distributed import DistributedContext
from dragoman.zoo.training.model_builder import InitializedModel, build_model
from dragoman.zoo.training.outputs.checkpoint import TrainingCheckpoint
from dragoman.zoo.training.outputs.model_card import build_model_card
from dragoman.zoo.training.outputs.progress import ProgressReporter
from dragoman.zoo.training.outputs.run_directory import (
    back_up_differing_card,
    load_resumable_checkpoint,
    lock_run_directory,
    write_model_files,
)
from dragoman.zoo.training.train_step import TrainStep
from dragoman.zoo.training.trainer import Trainer
from dragoman.zoo.training.validation import Validator

# A fine-tuned model keeps its parent's lexicon if it has under this fraction of the parent's pairs.
MAX_PAIR_FRACTION_TO_INHERIT_LEXICON = 0.5


def train_model(
    recipe: Recipe,
    corpus_reader: CorpusReader,
    run_directory: Path,
    distributed_context: DistributedContext,
    is_quiet: bool = False,
    finalize_only: bool = False,
) -> tuple[Architecture, SentencePieceTokenizer]:
    """Start a run in `run_directory`, or resume the one there, and write the model's files.

    Args:
        recipe: The run's configuration.
        corpus_reader: Reads the files that the recipe names.
        run_directory: Where the checkpoint, the log and the model are written.
        distributed_context: This process's device and rank.
        is_quiet: Whether to write progress only to the log file.
        finalize_only: Whether to write the model from the checkpoint with no further training.

    Returns:
        The trained model and its tokenizer.

    Raises:
        InvalidArgument: If the recipe or its data is invalid, or if `run_directory` is locked or
            holds a different run.
    """
    corpus_reader.check_files_exist(*recipe.corpora, recipe.validation)
    checkpoint_path = run_directory / CHECKPOINT_FILENAME
    if finalize_only and not checkpoint_path.exists():
        raise InvalidArgument(
            f"{run_directory} holds no run that has reached a validation", "--finish"
        )
    run_directory.mkdir(parents=True, exist_ok=True)
    is_leader = distributed_context.is_leader
    reporter = ProgressReporter(run_directory, is_silent=not is_leader, is_quiet=is_quiet)
    with lock_run_directory(run_directory) if is_leader else nullcontext():
        try:
            return _train_and_write_model(
                recipe=recipe,
                corpus_reader=corpus_reader,
                run_directory=run_directory,
                distributed_context=distributed_context,
                reporter=reporter,
                finalize_only=finalize_only,
            )
        except KeyboardInterrupt:
            if checkpoint_path.exists():
                reporter.log_message(
                    "Interrupted. Repeat the command to resume from the last validation, "
                    "or add --finish to write the model without further training"
                )
            raise


def _train_and_write_model(
    recipe: Recipe,
    corpus_reader: CorpusReader,
    run_directory: Path,
    distributed_context: DistributedContext,
    reporter: ProgressReporter,
    finalize_only: bool,
) -> tuple[Architecture, SentencePieceTokenizer]:
    checkpoint = load_resumable_checkpoint(run_directory, recipe)
    skip_counts = Counter[str]()
    validation_pairs = list(corpus_reader.read_pairs(recipe.validation, skip_counts))
    summary = format_corpus_summary(recipe.validation, len(validation_pairs), skip_counts)
    reporter.log_message(f"Validating on {summary}")

    # Build the tokenizer, the model and the dataset.
    if checkpoint:
        serialized_tokenizer = checkpoint.tokenizer
    else:
        serialized_tokenizer = distributed_context.broadcast_from_leader(
            lambda: load_or_train_tokenizer(recipe, corpus_reader)
        )
    tokenizer: SentencePieceTokenizer = SentencePieceProcessor(model_proto=serialized_tokenizer)
    torch.manual_seed(recipe.seed)
    initialized_model = build_model(recipe.model, tokenizer.vocab_size(), corpus_reader.directory)
    model = initialized_model.model
    dataset = build_dataset(recipe, corpus_reader, tokenizer, reporter.log_message)
    data_checksum = zlib.crc32(json.dumps(validation_pairs).encode(), dataset.compute_checksum())
    if checkpoint is None:
        recipe_sections = recipe.model_dump(mode="json")
        checkpoint = TrainingCheckpoint(recipe_sections, serialized_tokenizer, data_checksum)
    elif checkpoint.data_checksum != data_checksum:
        raise InvalidArgument(
            f"the run in {run_directory} was started with different data; choose another --out"
        )

    # Train.
    train_step = TrainStep(model, recipe, dataset, tokenizer, distributed_context)
    validator = Validator(validation_pairs, tokenizer, recipe.batches.pieces)
    if not finalize_only:
        parameter_count = sum(parameter.numel() for parameter in model.parameters())
        reporter.log_message(
            f"Training {parameter_count:,} parameters, with {tokenizer.vocab_size():,} pieces, "
            f"on {train_step.hardware_description}"
        )
        trainer = Trainer(recipe, checkpoint, train_step, validator, distributed_context, reporter)
        trainer.run_training(run_directory / CHECKPOINT_FILENAME)
    if not distributed_context.is_leader:
        return model, tokenizer

    # Write the model. The card's score is that of the float16 weights that are stored.
    weights = {name: tensor.half() for name, tensor in checkpoint.average_best_weights().items()}
    model.load_state_dict(weights)
    quality = (
        f"Greedy BLEU {validator.compute_bleu(model):.2f} on {recipe.validation} "
        f"(sacreBLEU {validator.bleu_signature})."
    )
    card = build_model_card(recipe, initialized_model, checkpoint, dataset.description, quality)
    pair_count = len(dataset.sources.lengths)
    lexicon = _build_lexicon(recipe, corpus_reader, initialized_model, pair_count, reporter)
    if backup_path := back_up_differing_card(run_directory, card):
        reporter.log_message(f"The existing card differs, and was moved to {backup_path}")
    write_model_files(
        run_directory,
        initialized_model,
        weights=weights,
        serialized_tokenizer=serialized_tokenizer,
        card=card,
        lexicon=lexicon,
        languages=recipe.languages,
        max_source_length=int(dataset.sources.lengths.max()),
    )
    reporter.log_message(f"Wrote {run_directory}. {card.quality}")
    return model, tokenizer


def _build_lexicon(
    recipe: Recipe,
    corpus_reader: CorpusReader,
    initialized_model: InitializedModel,
    pair_count: int,
    reporter: ProgressReporter,
) -> Lexicon:
    """Estimate a lexicon from the corpora, unless the parent model's is from far more pairs."""
    parent_lexicon = initialized_model.inherited_lexicon
    if (
        parent_lexicon
        and recipe.languages in initialized_model.inherited_languages
        and pair_count < MAX_PAIR_FRACTION_TO_INHERIT_LEXICON * parent_lexicon.pair_count
    ):
        return parent_lexicon
    # Imported late because it loads Numba, whose memory is not needed during training.
    from dragoman.zoo.training.data.lexicon import estimate_lexicon

    reporter.log_message("Estimating the lexicon for the adequacy check")
    return estimate_lexicon(
        pair for corpus in recipe.corpora for pair in corpus_reader.read_pairs(corpus, Counter())
    )
