"""The run directory: its lock, the checks before resuming, and the finished model's files."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors.torch import save

from dragoman.bundle.lexicon import Lexicon
from dragoman.bundle.manifest import (
    CARD_FILENAME,
    CHECKPOINT_FILENAME,
    LEXICON_FILENAME,
    RUN_METADATA_FILENAME,
    TOKENIZER_FILENAME,
    WEIGHTS_FILENAME,
    BundleCard,
    LanguagePair,
)
from dragoman.errors import InvalidArgument
from dragoman.zoo.training.config.recipe import Recipe
from dragoman.zoo.training.model_builder import InitializedModel
from dragoman.zoo.training.outputs.checkpoint import StateDict, TrainingCheckpoint

LOCK_FILENAME = ".lock"
MODEL_FILENAMES = (WEIGHTS_FILENAME, TOKENIZER_FILENAME, CARD_FILENAME, RUN_METADATA_FILENAME)


@contextmanager
def lock_run_directory(run_directory: Path) -> Iterator[None]:
    """Hold an exclusive lock, which the OS releases even if the process is killed.

    Raises:
        InvalidArgument: If another run holds the lock.
    """
    try:
        lock = FileLock(run_directory / LOCK_FILENAME).acquire(blocking=False)
    except Timeout:
        raise InvalidArgument(
            f"a run is in progress in {run_directory}; choose another --out"
        ) from None
    with lock:
        yield


def load_resumable_checkpoint(run_directory: Path, recipe: Recipe) -> TrainingCheckpoint | None:
    """Return the checkpoint in `run_directory`, or None if a new run can start there.

    Raises:
        InvalidArgument: If the checkpoint is unreadable or is from another recipe, or if the
            directory holds a model and no checkpoint.
    """
    checkpoint_path = run_directory / CHECKPOINT_FILENAME
    if not checkpoint_path.exists():
        if any((run_directory / filename).exists() for filename in MODEL_FILENAMES):
            raise InvalidArgument(
                f"{run_directory} already holds a model's files; choose another --out"
            )
        return None
    checkpoint = TrainingCheckpoint.load(checkpoint_path)
    # The card does not affect training, so it may change during a run.
    sections = recipe.model_dump(mode="json", exclude={"card"})
    changed_names = [name for name in sections if sections[name] != checkpoint.recipe.get(name)]
    if changed_names:
        raise InvalidArgument(
            f"the run in {run_directory} was started with a recipe that differs in "
            f"{', '.join(changed_names)}; choose another --out, and set model.start_from to this "
            "run to continue from its model"
        )
    return checkpoint


def back_up_differing_card(run_directory: Path, card: BundleCard) -> Path | None:
    """Rename the existing card if it differs from `card`, because the user may have edited it.

    Returns:
        The path of the backup, or None if none was needed.
    """
    path = run_directory / CARD_FILENAME
    if not path.exists() or path.read_text("utf-8", errors="replace") == card.to_toml():
        return None
    backup_paths = (path.with_stem(f"{path.stem}-{number}") for number in count(1))
    return path.rename(next(backup for backup in backup_paths if not backup.exists()))


def write_model_files(
    run_directory: Path,
    initialized_model: InitializedModel,
    weights: StateDict,
    serialized_tokenizer: bytes,
    card: BundleCard,
    lexicon: Lexicon,
    languages: LanguagePair,
    max_source_length: int,
) -> None:
    """Write the files that export reads. The metadata comes last, and marks the run as finished."""
    metadata = {
        "format_version": 1,
        "architecture": initialized_model.architecture,
        "hyperparameters": initialized_model.hyperparameters,
        "languages": [languages.model_dump()],
        "trained_length": max(max_source_length, initialized_model.inherited_trained_length),
    }
    metadata_path = run_directory / RUN_METADATA_FILENAME
    metadata_path.unlink(missing_ok=True)
    (run_directory / WEIGHTS_FILENAME).write_bytes(save(weights))
    (run_directory / TOKENIZER_FILENAME).write_bytes(serialized_tokenizer)
    (run_directory / LEXICON_FILENAME).write_text(lexicon.model_dump_json() + "\n", "utf-8")
    (run_directory / CARD_FILENAME).write_text(card.to_toml(), "utf-8")
    metadata_path.write_text(json.dumps(metadata, indent=2) + "\n", "utf-8")
