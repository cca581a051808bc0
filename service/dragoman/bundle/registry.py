"""Resolves model names to bundles: the built-in ones, and those in the user's zoo directory."""

import os
import re
import reprlib
from collections.abc import Iterable
from functools import partial
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path

from dragoman.bundle.ensemble import load_ensemble
from dragoman.bundle.loader import Bundle, load_bundle
from dragoman.bundle.manifest import (
    CHECKPOINT_FILENAME,
    ENSEMBLE_FILENAME,
    MANIFEST_FILENAME,
    REQUIRED_HASHED_FILENAMES,
    RUN_METADATA_FILENAME,
)
from dragoman.errors import InvalidArgument, UnknownModel

# A build may omit the built-in models.
BUILT_IN_MODELS_DIRECTORY = (
    Path(str(files("dragoman.models"))) if find_spec("dragoman.models") else Path(os.devnull)
)
MODEL_NAME_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
# Any one of these marks a directory as a bundle, so that a missing manifest is reported.
BUNDLE_MARKER_FILENAMES = (MANIFEST_FILENAME, ENSEMBLE_FILENAME, *REQUIRED_HASHED_FILENAMES)


class BundleRegistry:
    """The bundles that existed when the registry was created. Each is loaded on first use.

    A bundle in the zoo overrides a built-in one with the same name, except as a member of a
    built-in ensemble.

    Args:
        zoo_directory: A directory with one subdirectory per bundle.
        previous_registry: On a reload, the registry being replaced. Its loaded bundles are reused
            if their files have not changed.

    Raises:
        InvalidArgument: If `zoo_directory` is not a directory, or is itself a bundle.
    """

    def __init__(
        self, zoo_directory: Path | None = None, previous_registry: BundleRegistry | None = None
    ) -> None:
        self._zoo_directory = zoo_directory
        # These two are keyed by model name.
        self._built_in_directories: dict[str, Path] = {}
        if BUILT_IN_MODELS_DIRECTORY.is_dir():
            self._built_in_directories = _find_bundle_directories(BUILT_IN_MODELS_DIRECTORY)
        self._directories = dict(self._built_in_directories)
        if zoo_directory:
            self._directories |= _find_bundle_directories(zoo_directory)

        # These three are keyed by directory.
        self._signatures = {
            directory: get_file_signatures(sorted(directory.glob("*")))
            for directory in {*self._built_in_directories.values(), *self._directories.values()}
        }
        self._loaded_bundles: dict[Path, Bundle] = {}
        self._reusable_bundles: dict[Path, Bundle] = {}
        if previous_registry:
            self._reusable_bundles = {
                directory: bundle
                for directory, bundle in previous_registry._loaded_bundles.items()
                if self._signatures.get(directory) == previous_registry._signatures.get(directory)
            }

    @property
    def names(self) -> list[str]:
        return sorted(self._directories)

    def get_bundle(self, name: str) -> Bundle:
        """Return the bundle called `name`, loading it on first use.

        Raises:
            UnknownModel: If no bundle has that name.
            DamagedBundle: If the bundle cannot be loaded.
        """
        if (
            name not in self._directories
            and MODEL_NAME_PATTERN.fullmatch(name)
            and self._zoo_directory
            and _is_training_run(self._zoo_directory / name)
        ):
            raise UnknownModel(
                f"{name!r} is a training run; convert it to a model with `dragoman export`, "
                "using a different --name"
            )
        return self._get_or_load_bundle(_require_directory(self._directories, name))

    def get_directory(self, name: str) -> Path:
        return self._directories[name]

    def revert_bundle(self, name: str, previous_registry: BundleRegistry) -> None:
        """Restore the bundle that `name` had in `previous_registry`, or remove it if it is new."""
        directory = self._directories.pop(name)
        self._loaded_bundles.pop(directory, None)
        self._signatures.pop(directory, None)  # The next reload then tries this directory again.
        if previous_directory := previous_registry._directories.get(name):
            self._directories[name] = previous_directory
            self._loaded_bundles[previous_directory] = previous_registry.get_bundle(name)

    def _get_or_load_bundle(self, directory: Path) -> Bundle:
        if directory not in self._loaded_bundles:
            # If two threads load it at once, setdefault makes both return the same object.
            self._loaded_bundles.setdefault(directory, self._load_bundle(directory))
        return self._loaded_bundles[directory]

    def _load_bundle(self, directory: Path) -> Bundle:
        is_built_in = directory.parent == BUILT_IN_MODELS_DIRECTORY
        member_directories = self._built_in_directories if is_built_in else self._directories
        bundle = self._reusable_bundles.pop(directory, None)
        if bundle and self._has_current_members(bundle, member_directories):
            return bundle
        if (directory / ENSEMBLE_FILENAME).exists():
            return load_ensemble(directory, partial(self._get_member, member_directories))
        return load_bundle(directory)

    def _has_current_members(self, bundle: Bundle, directories: dict[str, Path]) -> bool:
        """Return whether every member's name still resolves to the same Bundle object."""
        return all(
            member.name in directories
            and self._get_or_load_bundle(directories[member.name]) is member
            for member, _ in bundle.members
        )

    def _get_member(self, directories: dict[str, Path], name: str) -> Bundle:
        directory = _require_directory(directories, name)
        if (directory / ENSEMBLE_FILENAME).exists():
            raise ValueError(f"{name} is itself an ensemble; list its members instead")
        return self._get_or_load_bundle(directory)


def get_file_signatures(paths: Iterable[Path]) -> list[object]:
    """Return a `stat` signature for each of `paths`, or None for one that is inaccessible.

    A signature changes if the file changes or if a symlink to it is retargeted, which is how
    Kubernetes updates a mounted file.
    """
    return [_get_file_signature(path) for path in paths]


def _get_file_signature(path: Path) -> object:
    try:
        status = path.stat()
    except OSError:
        return None
    return path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _require_directory(directories: dict[str, Path], name: str) -> Path:
    if name not in directories:
        # reprlib shortens the name: a long error detail would displace the gRPC status.
        raise UnknownModel(
            f"unknown model {reprlib.repr(name)}; the models are {', '.join(sorted(directories))}"
        )
    return directories[name]


def _find_bundle_directories(zoo_directory: Path) -> dict[str, Path]:
    if not zoo_directory.is_dir():
        raise InvalidArgument(f"{zoo_directory} is not a directory", "zoo")
    if (zoo_directory / MANIFEST_FILENAME).exists() or (zoo_directory / ENSEMBLE_FILENAME).exists():
        raise InvalidArgument(f"{zoo_directory} is a bundle; specify its parent directory", "zoo")
    return {path.name: path for path in zoo_directory.iterdir() if _is_bundle_directory(path)}


def _is_bundle_directory(path: Path) -> bool:
    # A zoo on its own volume has a lost+found, which only root may read.
    if path.name.startswith(".") or path.name == "lost+found":
        return False
    has_marker = any((path / filename).exists() for filename in BUNDLE_MARKER_FILENAMES)
    return has_marker and not _is_training_run(path)


def _is_training_run(directory: Path) -> bool:
    run_filenames = (CHECKPOINT_FILENAME, RUN_METADATA_FILENAME)
    has_run_file = any((directory / filename).exists() for filename in run_filenames)
    return has_run_file and not (directory / MANIFEST_FILENAME).exists()
