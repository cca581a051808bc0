"""The kernel cache and the plan cache are keyed on all the source that their entries depend on."""

import ast
import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

from dragoman.jit.module_fingerprint import compute_module_fingerprint, find_transitive_imports
from dragoman.runtime import plan_cache

REPOSITORY_ROOT = Path(__file__).parents[2]
KERNEL_SOURCE = """
from dragoman.jit.decorators import kernel
from sample.limits import LIMIT

@kernel
def get_limit():
    return LIMIT
"""
RUN_KERNEL_SCRIPT = """
from sample.kernels import get_limit

print(get_limit(), "cached" if get_limit.stats.cache_hits else "compiled")
"""


@pytest.fixture
def create_package(tmp_path, monkeypatch):
    """Return a function that writes and imports a package, given its sources by relative path."""
    package_names = []

    def create_package(name, sources_by_path):
        for relative_path, source in ({"__init__.py": ""} | sources_by_path).items():
            path = tmp_path / name / relative_path
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        importlib.import_module(name)
        package_names.append(name)
        return tmp_path / name

    yield create_package
    for name in package_names:
        del sys.modules[name]


@pytest.fixture
def kernel_package(create_package):
    """A package whose kernel reads a constant that is two imports away."""
    sources_by_path = {
        "kernels.py": KERNEL_SOURCE,
        "limits.py": "from sample.constants import BASE\nLIMIT = BASE + 1\n",
        "constants.py": "BASE = 1\n",
    }
    return create_package("sample", sources_by_path)


def run_kernel_in_new_process(package_directory, cache_directory):
    process = subprocess.run(
        [sys.executable, "-B", "-c", RUN_KERNEL_SCRIPT],
        cwd=package_directory.parent,
        env=os.environ | {"DRAGOMAN_CACHE": str(cache_directory)},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()


def parse_imported_names(path):
    names = set()
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names.add(node.module)
            names.update(f"{node.module}.{alias.name}" for alias in node.names)
    return names


def test_kernel_is_recompiled_only_when_an_imported_module_changes(kernel_package, tmp_path):
    cache_directory = tmp_path / "cache"
    assert run_kernel_in_new_process(kernel_package, cache_directory) == "2 compiled"

    (kernel_package / "unrelated.py").write_text("BASE = 5\n")
    assert run_kernel_in_new_process(kernel_package, cache_directory) == "2 cached"

    (kernel_package / "constants.py").write_text("BASE = 41\n")
    assert run_kernel_in_new_process(kernel_package, cache_directory) == "42 compiled"


def test_kernel_runs_uncached_if_the_cache_is_unwritable(kernel_package, tmp_path):
    regular_file = tmp_path / "file"
    regular_file.touch()

    assert run_kernel_in_new_process(kernel_package, regular_file / "cache") == "2 compiled"
    assert not list(tmp_path.rglob("*.gz"))


def test_find_transitive_imports_follows_every_import_syntax(create_package):
    main_source = """import os, syntax.plain as alias
from syntax import submodule
from syntax.nested import (  # A comment (with parentheses).
    parenthesized,
)
from .relative import VALUE

def load():
    from syntax.lazy import VALUE
"""
    sources_by_path = {
        "main.py": main_source,
        "plain.py": "import syntax.main\n",
        "submodule.py": "",
        "nested/parenthesized.py": "from ..indirect import VALUE\n",
        "indirect.py": "",
        "relative.py": "",
        "lazy.py": "raise AssertionError('must not be executed')\n",
        "unused.py": "",
    }
    create_package("syntax", sources_by_path)
    expected_names = ["main", "plain", "submodule", "nested.parenthesized", "indirect", "relative"]
    expected = {"syntax", "syntax.lazy", *(f"syntax.{name}" for name in expected_names)}

    assert find_transitive_imports("syntax.main") == expected


def test_fingerprint_does_not_depend_on_the_location_of_a_module(create_package):
    source = "from moved.constants import BASE\n"
    sources_by_path = {"cache.py": source, "nested/cache.py": source, "constants.py": "BASE = 1\n"}
    create_package("moved", sources_by_path)

    expected = compute_module_fingerprint("moved.cache")

    assert compute_module_fingerprint("moved.nested.cache") == expected


def test_kernel_cache_keys_cover_every_import_that_python_parses():
    paths_by_module = {
        ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path
        for root in (REPOSITORY_ROOT / "service", REPOSITORY_ROOT / "zoo")
        for path in root.glob("dragoman/**/*.py")
    }
    kernel_modules = [
        name
        for name, path in paths_by_module.items()
        if "from dragoman.jit.decorators import" in path.read_text()
    ]

    for name in set().union(*map(find_transitive_imports, kernel_modules)):
        expected = parse_imported_names(paths_by_module[name]) & paths_by_module.keys()
        assert find_transitive_imports(name) >= expected
    kernel_packages = {name.split(".")[1] for name in kernel_modules}
    assert kernel_packages >= {"runtime", "decoding", "zoo"}


def test_attention_kernel_key_covers_no_slot_and_the_cache_line_size():
    modules = find_transitive_imports("dragoman.runtime.cpu.kernels.cached_attention")

    assert modules >= {"dragoman.bundle.manifest", "dragoman.runtime.cpu.graph_capture"}


def test_plan_cache_key_covers_the_compiler_and_the_plan_format():
    modules = find_transitive_imports(plan_cache.__name__)

    assert modules >= {
        "dragoman.runtime.compiler.cpu_lowering",
        "dragoman.runtime.compiler.cuda_lowering",
        "dragoman.runtime.execution_plan",
        "dragoman.bundle.manifest",
    }
