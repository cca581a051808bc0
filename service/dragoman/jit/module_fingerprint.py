"""Cache keys for compiled artifacts: a hash of a module's source and of its transitive imports.

Imports are found with a regular expression, because parsing the modules with `ast` would slow every
start-up. A false match, such as an example in a docstring, can only add a module to the key.
"""

import hashlib
import re
import sys
from collections.abc import Iterator
from functools import cache
from importlib.util import resolve_name
from pathlib import Path
from typing import NamedTuple

FINGERPRINT_LENGTH = 16  # In hexadecimal digits.
PACKAGE_FILENAME = "__init__.py"
# Group 1 is the module after `from`, if any. Group 2 is the text after `import`.
IMPORT_PATTERN = re.compile(r"\n *+(?:from ([\w.]+) )?import (\((?:[^)#]|#.*)*+\)|.*)")
DOTTED_NAME_PATTERN = re.compile(r"\w[\w.]*")


class _ModuleSummary(NamedTuple):
    source_digest: bytes
    imported_modules: frozenset[str]


def compute_module_fingerprint(module_name: str) -> str:
    """Hash the source of every module in `find_transitive_imports(module_name)`.

    The result depends only on the contents of the files, and not on their paths. Each file is read
    once per process.
    """
    digests = [_scan_module(name).source_digest for name in find_transitive_imports(module_name)]
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:FINGERPRINT_LENGTH]


def find_transitive_imports(module_name: str) -> set[str]:
    """Return `module_name` and the modules of its top-level package that it transitively imports.

    Imports inside functions count too. No module is executed.

    Raises:
        ModuleNotFoundError: If `module_name` has no source file.
    """
    visited_modules = {module_name}
    pending_modules = [module_name]
    while pending_modules:
        new_modules = _scan_module(pending_modules.pop()).imported_modules - visited_modules
        visited_modules |= new_modules
        pending_modules.extend(new_modules)
    return visited_modules


@cache
def _scan_module(module_name: str) -> _ModuleSummary:
    path = _find_source_path(module_name)
    if path is None:
        raise ModuleNotFoundError(f"module {module_name} has no source file", name=module_name)
    source = path.read_bytes()
    package = module_name if path.name == PACKAGE_FILENAME else module_name.rpartition(".")[0]
    prefix = module_name.partition(".")[0] + "."
    imported_modules = frozenset(
        name
        for name in _iter_imported_names(source.decode(), package)
        if f"{name}.".startswith(prefix) and _find_source_path(name)
    )
    return _ModuleSummary(hashlib.sha256(source).digest(), imported_modules)


def _iter_imported_names(source: str, package: str) -> Iterator[str]:
    """Yield each absolute name that `source` imports, whether of a module or of an attribute."""
    for from_module, import_list in IMPORT_PATTERN.findall("\n" + source):
        names = DOTTED_NAME_PATTERN.findall(import_list)
        if from_module:
            parent_module = resolve_name(from_module, package)
            yield parent_module
            yield from (f"{parent_module}.{name}" for name in names)
        else:
            yield from names


@cache
def _find_source_path(module_name: str) -> Path | None:
    """Return the module's file, or None if the name is an attribute or a namespace package."""
    if module_name in sys.modules:
        filename = getattr(sys.modules[module_name], "__file__", None)
        return Path(filename) if filename else None
    parent_path = _find_source_path(module_name.rpartition(".")[0]) if "." in module_name else None
    if parent_path and parent_path.name != PACKAGE_FILENAME:
        return None
    # `importlib.util.find_spec` would import the parent packages.
    top_level_package, *parts = module_name.split(".")
    for root_directory in getattr(sys.modules.get(top_level_package), "__path__", ()):
        stem = Path(root_directory, *parts)
        for path in stem / PACKAGE_FILENAME, stem.with_suffix(".py"):
            if path.is_file():
                return path
    return None
