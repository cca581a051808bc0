"""Loads a bundle from its directory, and verifies its files against the manifest."""

import hashlib
import json
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakValueDictionary

from pydantic import ValidationError

from dragoman.bundle.lexicon import Lexicon
from dragoman.bundle.manifest import (
    CARD_FILENAME,
    FORMAT_VERSION,
    LEXICON_FILENAME,
    MANIFEST_FILENAME,
    OPTIONAL_HASHED_FILENAMES,
    REQUIRED_HASHED_FILENAMES,
    SOURCE_TOKENIZER_FILENAME,
    TOKENIZER_FILENAME,
    WEIGHTS_FILENAME,
    BundleCard,
    Manifest,
)
from dragoman.bundle.tokenizer import Tokenizer
from dragoman.errors import DamagedBundle, format_validation_error

# Bundles that were trained on the same data share one lexicon in memory.
_lexicons_by_digest = WeakValueDictionary[str, Lexicon]()


@dataclass(frozen=True, eq=False)
class Bundle:
    """A model's metadata and tokenizers. The runtime loads its graphs and weights separately.

    Bundles compare and hash by identity, so a reloaded bundle is a different cache key.

    Attributes:
        name: The model's name in requests, which is that of its directory.
        tokenizer: The target tokenizer.
        source_tokenizer: The same object as `tokenizer`, unless the bundle has a separate one.
        members: For an ensemble, each member with its weight. The weights sum to 1.
        lexicon: The table for the adequacy check, if the bundle has one.
    """

    name: str
    directory: Path
    manifest: Manifest
    card: BundleCard
    tokenizer: Tokenizer
    source_tokenizer: Tokenizer
    members: tuple[tuple[Bundle, float], ...] = ()
    lexicon: Lexicon | None = None

    @property
    def weights_sha256(self) -> str:
        return self.manifest.sha256[WEIGHTS_FILENAME]


def load_bundle(directory: Path) -> Bundle:
    """Load the single-model bundle in `directory`. For an ensemble, see `load_ensemble`.

    Raises:
        DamagedBundle: If a file is missing, is invalid, or does not match the manifest.
    """
    with wrap_bundle_errors(directory / MANIFEST_FILENAME) as path:
        manifest = _read_manifest(path)
    _verify_digests(directory, manifest)
    tokenizer = _load_tokenizer(directory / TOKENIZER_FILENAME, manifest)
    source_tokenizer = tokenizer
    if SOURCE_TOKENIZER_FILENAME in manifest.sha256:
        source_tokenizer = _load_tokenizer(directory / SOURCE_TOKENIZER_FILENAME, manifest)
    with wrap_bundle_errors(directory / CARD_FILENAME) as path:
        card = read_card(path)
    return Bundle(
        name=directory.name,
        directory=directory,
        manifest=manifest,
        card=card,
        tokenizer=tokenizer,
        source_tokenizer=source_tokenizer,
        lexicon=_load_shared_lexicon(directory, manifest),
    )


def read_lexicon(path: Path) -> Lexicon:
    """Parse a lexicon.json. Raise ValueError if it is invalid or has another format version."""
    fields = json.loads(path.read_bytes())
    check_format_version(fields)
    return Lexicon.model_validate(fields)


def read_card(path: Path) -> BundleCard:
    """Parse a card.toml. Raise ValueError if it is invalid."""
    return BundleCard.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))


def compute_file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_format_version(fields: object) -> None:
    """Raise ValueError if the parsed file `fields` declares an unsupported `format_version`.

    Call it before schema validation, whose errors for another version would hide the cause.
    """
    if isinstance(fields, dict) and fields.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise ValueError(
            f"it has format version {fields['format_version']}, "
            f"and this release reads version {FORMAT_VERSION}"
        )


@contextmanager
def wrap_bundle_errors(path: Path) -> Iterator[Path]:
    """Yield `path`, and convert the block's I/O and parsing errors to a DamagedBundle naming it."""
    bundle_name = path.parent.name
    try:
        yield path
    except ValidationError as error:
        violations = format_validation_error(error)
        raise DamagedBundle(bundle_name, f"{path.name}: {violations}") from error
    except OSError as error:
        raise DamagedBundle(bundle_name, f"{path.name}: {error.strerror}") from error
    except (ValueError, RuntimeError) as error:
        raise DamagedBundle(bundle_name, f"{path.name}: {error}") from error


def _read_manifest(path: Path) -> Manifest:
    fields = json.loads(path.read_bytes())
    check_format_version(fields)
    return Manifest.model_validate(fields)


def _verify_digests(directory: Path, manifest: Manifest) -> None:
    optional_filenames = [name for name in OPTIONAL_HASHED_FILENAMES if name in manifest.sha256]
    for filename in (*REQUIRED_HASHED_FILENAMES, *optional_filenames):
        with wrap_bundle_errors(directory / filename) as path:
            if compute_file_sha256(path) != manifest.sha256.get(filename):
                raise ValueError("its SHA-256 does not match the manifest")


def _load_tokenizer(path: Path, manifest: Manifest) -> Tokenizer:
    with wrap_bundle_errors(path):
        tokenizer = Tokenizer(path)
        if tokenizer.vocabulary != manifest.vocabulary:
            raise ValueError("its vocabulary does not match the manifest")
    return tokenizer


def _load_shared_lexicon(directory: Path, manifest: Manifest) -> Lexicon | None:
    digest = manifest.sha256.get(LEXICON_FILENAME)
    if digest is None:
        return None
    with wrap_bundle_errors(directory / LEXICON_FILENAME) as path:
        lexicon = _lexicons_by_digest.get(digest) or read_lexicon(path)
    _lexicons_by_digest[digest] = lexicon
    return lexicon
