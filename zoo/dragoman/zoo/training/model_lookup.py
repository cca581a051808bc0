"""Finds the existing model whose weights or tokenizer a recipe starts from."""

from pathlib import Path

from dragoman.bundle.manifest import TOKENIZER_FILENAME
from dragoman.bundle.registry import BUILT_IN_MODELS_DIRECTORY
from dragoman.errors import UnknownModel


def find_model_directory(name: str, data_directory: Path) -> Path:
    """Return the directory of the built-in model `name`, or else `data_directory / name`.

    Raises:
        UnknownModel: If `name` is not a built-in model, a bundle or a finished run.
    """
    built_in_directories = {
        tokenizer_path.parent.name: tokenizer_path.parent
        for tokenizer_path in sorted(BUILT_IN_MODELS_DIRECTORY.glob(f"*/{TOKENIZER_FILENAME}"))
    }
    if name in built_in_directories:
        return built_in_directories[name]
    model_directory = data_directory / name
    if (model_directory / TOKENIZER_FILENAME).is_file():
        return model_directory
    raise UnknownModel(
        f"{name!r} is not one of {', '.join(built_in_directories)}, and {model_directory} is not "
        "the directory of a bundle or a finished run"
    )
