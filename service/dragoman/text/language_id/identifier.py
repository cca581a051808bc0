"""Language probabilities from py3langid, whose model is memory-mapped from DRAGOMAN_CACHE."""

import logging
import threading
import zlib
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from py3langid.langid import MODEL_DIR, MODEL_FILE, LanguageIdentifier
from py3langid.modelio import load_model

from dragoman.files.atomic_write import replace_atomically
from dragoman.files.disk_cache import get_cache_directory

# Longer input is truncated: the time grows with its length, and the accuracy does not.
MAX_IDENTIFIED_CHARACTERS = 400
# py3langid's class for numbers, markup and identifiers.
NO_LANGUAGE_CODE = "zxx"
# Language subtags that py3langid names differently.
CODE_ALIASES = {"nb": "no", "fil": "tl", "cmn": "zh", "arb": "ar", "pes": "fa", "zsm": "ms"}
# Varieties that py3langid separates from their standard language, unreliably in one sentence.
VARIETY_CODES = {"zh": ("yue", "wuu"), "ar": ("ary", "arz"), "en": ("pcm",), "es": ("ext",)}
ARRAY_NAMES = ("weights", "priors", "classes", "transitions", "transition_rows", "features")
CHECKSUMS_FILENAME = "checksums.txt"
READ_CHUNK_BYTES = 1 << 20

type ModelArrays = dict[str, NDArray[Any]]

log = logging.getLogger(__name__)
_load_lock = threading.Lock()


def get_language_code(tag: str) -> str:
    """Return py3langid's code for a language tag, without region or script: "pt" for "pt_BR"."""
    language = tag.strip().lower().replace("-", "_").partition("_")[0]
    return CODE_ALIASES.get(language, language)


def compute_language_probabilities(text: str) -> dict[str, float]:
    """Return the probability of each language code for `text`."""
    # The features are byte n-grams, and the most informative ones include a word boundary.
    probabilities = dict(load_language_identifier().rank(f" {text[:MAX_IDENTIFIED_CHARACTERS]} "))
    for code, varieties in VARIETY_CODES.items():
        probabilities[code] += sum(probabilities.pop(variety) for variety in varieties)
    return probabilities


def get_most_probable_language(probabilities: Mapping[str, float]) -> str:
    return max(probabilities, key=probabilities.__getitem__)


@cache
def get_identifiable_languages() -> frozenset[str]:
    """Return the codes that the identifier can report. The first call loads its model."""
    return frozenset(compute_language_probabilities("")) - {NO_LANGUAGE_CODE}


def load_language_identifier() -> LanguageIdentifier:
    """Return the process's identifier, loading it on the first call."""
    with _load_lock:
        return _create_identifier()


@cache
def _create_identifier() -> LanguageIdentifier:
    arrays = load_model_arrays(get_cache_directory() / "languages")
    # py3langid indexes these tables once per input byte. A memoryview returns plain ints, which
    # is several times faster than indexing an ndarray.
    return LanguageIdentifier(
        arrays["weights"],
        arrays["priors"],
        arrays["classes"].tolist(),
        arrays["transitions"].data,
        arrays["features"].data,
        norm_probs=True,
        tk_row=arrays["transition_rows"].data,
    )


def load_model_arrays(cache_directory: Path) -> ModelArrays:
    """Return the model's arrays, memory-mapped from `cache_directory` if it is writable.

    py3langid ships its model LZMA-compressed, and would decompress it into private memory in
    every process. A missing or corrupt cache file is rewritten.
    """
    model_path = MODEL_DIR / MODEL_FILE
    directory = cache_directory / f"{_compute_checksum(model_path):08x}"
    with suppress(OSError, ValueError):
        return _map_arrays(directory)
    arrays = dict(zip(ARRAY_NAMES, map(np.asarray, load_model(model_path)), strict=True))
    try:
        _save_arrays(arrays, directory)
        return _map_arrays(directory)
    except (OSError, ValueError) as error:
        log.info("the language identification model is not cached: %s", error)
        return arrays


def _map_arrays(directory: Path) -> ModelArrays:
    """Memory-map the cached arrays. Raise ValueError if a file has the wrong checksum."""
    if (directory / CHECKSUMS_FILENAME).read_text("ascii") != _format_checksums(directory):
        raise ValueError(f"the files in {directory} do not match their checksums")
    # asarray drops the np.memmap subclass, whose indexing is slow.
    return {
        name: np.asarray(np.load(directory / f"{name}.npy", mmap_mode="r")) for name in ARRAY_NAMES
    }


def _save_arrays(arrays: ModelArrays, directory: Path) -> None:
    """Write each file atomically, as another process may be reading the directory."""
    directory.mkdir(parents=True, exist_ok=True)
    for name, array in arrays.items():
        with replace_atomically(directory / f"{name}.npy") as temporary_path:
            np.save(temporary_path, array)
    with replace_atomically(directory / CHECKSUMS_FILENAME) as temporary_path:
        temporary_path.write_text(_format_checksums(directory), "ascii")


def _format_checksums(directory: Path) -> str:
    return " ".join(str(_compute_checksum(directory / f"{name}.npy")) for name in ARRAY_NAMES)


def _compute_checksum(path: Path) -> int:
    """Return the file's CRC-32. It is read in chunks, so it does not become resident memory."""
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(READ_CHUNK_BYTES):
            checksum = zlib.crc32(chunk, checksum)
    return checksum
