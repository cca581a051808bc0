"""`dragoman export`: converts a checkpoint, or a T5 or Marian model, to a bundle."""

import re
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pydantic import ValidationError

from dragoman.bundle.manifest import (
    SHORTLIST_PROJECTION_FILENAME,
    TASK_NAME_PATTERN,
    UNDETERMINED_PAIR,
    LanguagePair,
    Manifest,
)
from dragoman.cli.options.common import (
    add_encoding_argument,
    add_settings_arguments,
    get_settings_overrides,
)
from dragoman.config.settings import Settings
from dragoman.errors import InvalidArgument, Unavailable
from dragoman.files.line_reader import iter_line_batches, open_input

REQUIRED_MODULES = ("torch", "onnxscript", "huggingface_hub", "langcodes")
MIN_SAMPLE_SENTENCES = 100
MAX_SAMPLE_SENTENCES = 1000


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="SOURCE",
        help="the model to export: a Hugging Face name such as google-t5/t5-small[@REVISION]; a "
        "directory with a Hugging Face model, a training run or a bundle; a .safetensors "
        "checkpoint; or the name of a model in the zoo",
    )
    parser.add_argument("--name", help="the name of the new model (default: derived from SOURCE)")
    parser.add_argument(
        "--tokenizer",
        type=Path,
        metavar="FILE",
        help="the SentencePiece model (default: pieces.model in the checkpoint's directory)",
    )
    parser.add_argument("--card", type=Path, metavar="FILE", help="the model card, in TOML")
    parser.add_argument(
        "--languages",
        metavar="FROM-TO,...",
        help="the language pairs that the model translates, such as en-de,en-fr",
    )
    parser.add_argument(
        "--prefix",
        action="append",
        default=[],
        metavar="NAME=TEXT",
        help="the source prefix TEXT that selects NAME, which is a language pair such as en-es or "
        "a task such as simplify; repeatable",
    )
    parser.add_argument(
        "--trained-length",
        type=int,
        metavar="TOKENS",
        help="the maximum source length seen in training; longer sources get a quality flag",
    )
    parser.add_argument(
        "--sample",
        type=Path,
        metavar="FILE",
        help="source sentences, one per line, on which to fit the vocabulary shortlist that speeds "
        "up CPU decoding (default: a built-in sample for English, otherwise no shortlist)",
    )
    add_encoding_argument(parser)
    add_settings_arguments(parser, ["zoo"])


def run(options: Namespace) -> None:
    _require_export_extra()
    zoo = Settings.load(**get_settings_overrides(options)).zoo
    if zoo is None:
        raise InvalidArgument("is required; give the directory to write the bundle to", "--zoo")
    if options.trained_length is not None and options.trained_length < 1:
        raise InvalidArgument("must be 1 or more", "--trained-length")
    pair_names = re.findall(r"[^,\s]+", options.languages or "")
    listed_pairs = [_parse_language_pair(name, "--languages") for name in pair_names]
    prefixed_pairs, prefixes_by_task = _parse_prefixes(options.prefix)
    sample = _read_sample(options.sample, options.encoding) if options.sample else None

    # Imported late, so that --help and argument errors do not load PyTorch.
    from dragoman.bundle.loader import load_bundle
    from dragoman.bundle.registry import BUILT_IN_MODELS_DIRECTORY, BundleRegistry
    from dragoman.export.checkpoint_resolver import resolve_checkpoint
    from dragoman.export.exporter import check_destination, export_bundle

    name = options.name or Path(options.source.split("@")[0]).name.removesuffix(".safetensors")
    check_destination(zoo, name)
    with TemporaryDirectory() as temporary_directory:
        registry = BundleRegistry(zoo if zoo.exists() else None)
        checkpoint = resolve_checkpoint(options.source, registry, Path(temporary_directory))
        languages = _merge_language_pairs(checkpoint.languages, listed_pairs, prefixed_pairs)
        if listed_pairs or prefixed_pairs or options.tokenizer:
            # The projection was fitted to other outputs.
            checkpoint = replace(checkpoint, shortlist_projection_path=None)
        if languages != checkpoint.languages:
            checkpoint = replace(checkpoint, lexicon=None)  # It was estimated for another pair.
        values_by_field: dict[str, Any] = {
            "tokenizer": options.tokenizer,
            "card": options.card,
            "languages": languages,
            "tasks": checkpoint.tasks | prefixes_by_task,
            "trained_length": options.trained_length,
            "calibration_texts": sample,
        }
        overrides = {field: value for field, value in values_by_field.items() if value}
        max_difference = export_bundle(replace(checkpoint, **overrides), zoo, name)
    print(f"wrote {zoo / name}; its log-probabilities are within {max_difference:.1g} of PyTorch's")
    _print_bundle_summary(load_bundle(zoo / name).manifest)
    if (BUILT_IN_MODELS_DIRECTORY / name).exists():
        print(f"  overrides the built-in {name}; to serve both, choose another --name")


def _require_export_extra() -> None:
    if missing_modules := [name for name in REQUIRED_MODULES if not find_spec(name)]:
        raise Unavailable(
            f"export needs {' and '.join(missing_modules)}: install the `export` extra "
            '(in a clone: pip install ".[export]")'
        )


def _print_bundle_summary(manifest: Manifest) -> None:
    """Print the language pairs for review: a fine-tuned model often lists its base model's."""
    for pair in manifest.languages:
        prefix_note = f", with the prefix {pair.prefix!r}" if pair.prefix else ""
        print(f"  translates {pair}{prefix_note}")
    print("  if that is wrong, export it again with --languages or --prefix")
    if SHORTLIST_PROJECTION_FILENAME not in manifest.sha256:
        print("  has no vocabulary shortlist, which would speed up CPU decoding; see --sample")


def _read_sample(path: Path, encoding: str) -> tuple[str, ...]:
    """Return the distinct lines among the first MAX_SAMPLE_SENTENCES that are not blank."""
    with open_input(path) as file:
        lines = chain.from_iterable(iter_line_batches(file, encoding))
        sentences = filter(None, map(str.strip, lines))
        sample = tuple(dict.fromkeys(islice(sentences, MAX_SAMPLE_SENTENCES)))
    if len(sample) < MIN_SAMPLE_SENTENCES:
        raise InvalidArgument(
            f"{path} has {len(sample)} distinct sentences, and needs {MIN_SAMPLE_SENTENCES}",
            "--sample",
        )
    return sample


def _parse_language_pair(text: str, flag: str, prefix: str = "") -> LanguagePair:
    source, _, target = text.partition("-")
    try:
        return LanguagePair(source=source, target=target, prefix=prefix)
    except ValidationError:
        description = f"{text!r} is not a language pair such as en-de or en-pt_BR"
        raise InvalidArgument(description, flag) from None


def _parse_prefixes(arguments: list[str]) -> tuple[list[LanguagePair], dict[str, str]]:
    """Split the values of --prefix into language pairs, and prefixes by task name."""
    pairs = []
    prefixes_by_task = {}
    for argument in arguments:
        name, separator, prefix = argument.partition("=")
        if separator and "-" in name:
            pairs.append(_parse_language_pair(name, "--prefix", prefix))
        elif separator and re.fullmatch(TASK_NAME_PATTERN, name):
            prefixes_by_task[name] = prefix
        else:
            description = f"{name!r} is not of the form en-es=TEXT or simplify=TEXT"
            raise InvalidArgument(description, "--prefix")
    return pairs, prefixes_by_task


def _merge_language_pairs(
    checkpoint_pairs: Sequence[LanguagePair],
    listed_pairs: list[LanguagePair],
    prefixed_pairs: list[LanguagePair],
) -> tuple[LanguagePair, ...]:
    """Return the bundle's language pairs.

    Args:
        checkpoint_pairs: The pairs that the checkpoint declares.
        listed_pairs: From --languages. They replace `checkpoint_pairs`, but inherit their prefixes.
        prefixed_pairs: From --prefix. They are added, or override a pair's prefix.
    """
    pairs = [*(listed_pairs or checkpoint_pairs), *prefixed_pairs]
    pairs_by_name = {str(pair): pair for pair in pairs if pair != UNDETERMINED_PAIR}
    if any(pair.prefix for pair in checkpoint_pairs):
        prefixed_names = {str(pair) for pair in prefixed_pairs}
        for pair in listed_pairs:
            if str(pair) not in prefixed_names:
                prefix = _find_inherited_prefix(pair, checkpoint_pairs)
                pairs_by_name[str(pair)] = pair.model_copy(update={"prefix": prefix})
    return tuple(pairs_by_name.values())


def _find_inherited_prefix(pair: LanguagePair, checkpoint_pairs: Sequence[LanguagePair]) -> str:
    matching_sources = (pair.source, UNDETERMINED_PAIR.source)
    for checkpoint_pair in checkpoint_pairs:
        if checkpoint_pair.source in matching_sources and checkpoint_pair.target == pair.target:
            return checkpoint_pair.prefix
    description = f"the model needs a source prefix for {pair}; add --prefix {pair}=TEXT"
    raise InvalidArgument(description, "--languages")
