"""The disk cache under corruption, concurrent writers, a full disk and its size limit."""

import gzip
import os
import shutil
import subprocess
import sys
from pathlib import Path
from random import Random

import pytest

from dragoman.bundle.loader import load_bundle
from dragoman.errors import InvalidArgument
from dragoman.files.disk_cache import read_cache_entry
from dragoman.jit import kernel_cache
from dragoman.runtime.device import DeviceConfig
from dragoman.runtime.execution_plan import read_plan
from dragoman.runtime.model import LoadedModel
from load.support.harness import DRAGOMAN_COMMAND

# The German sentence needs the language identifier.
TEXTS = ["A dog runs.", "Bitte schließen Sie die Tür."]
KERNEL_SAMPLING_STRIDE = 8  # Compiling all of them again would take half a minute.
SPECIALIZED_KERNEL_SOURCE = """
import sys
from dragoman.jit.decorators import kernel

def specialize(factor):
    @kernel
    def scale(x):
        return factor * x
    return scale

def call_both(first, second):
    import numba
    return numba.njit(lambda x: (first(x), second(x)))(1)
"""


def truncate_to_nothing(content, rng):
    return b""


def truncate_to_half(content, rng):
    return content[: len(content) // 2]


def flip_one_bit(content, rng):
    # In the middle half, which is payload in every format.
    index = rng.randrange(len(content) // 4, 3 * len(content) // 4)
    return content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :]


CORRUPTIONS = (truncate_to_nothing, truncate_to_half, flip_one_bit)


def run_python(cache_directory, *arguments, cwd=None):
    return subprocess.Popen(
        [sys.executable, *arguments],
        env=os.environ | {"DRAGOMAN_CACHE": str(cache_directory)},
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def get_output(process):
    output, _ = process.communicate()
    assert process.returncode == 0, output
    return output.strip()


def translate_in_new_process(cache_directory):
    return get_output(run_python(cache_directory, *DRAGOMAN_COMMAND[1:], "translate", *TEXTS))


def list_files(directory):
    return sorted(path for path in directory.rglob("*") if path.is_file())


@pytest.fixture(scope="module")
def warm_cache(local_client, tmp_path_factory):
    """A cache with the kernels that other tests have compiled, and one model's other files."""
    local_client.translate(TEXTS)
    directory = tmp_path_factory.mktemp("cache")
    shutil.copytree(Path(os.environ["DRAGOMAN_CACHE"], "kernels"), directory / "kernels")
    return directory, translate_in_new_process(directory)


@pytest.fixture
def run_kernel_script(tmp_path):
    """A function that starts a script, which has the names of SPECIALIZED_KERNEL_SOURCE."""
    (tmp_path / "kernels.py").write_text(SPECIALIZED_KERNEL_SOURCE)
    return lambda script: run_python(
        tmp_path / "cache", "-B", "-c", f"from kernels import *\n{script}", cwd=tmp_path
    )


@pytest.mark.parametrize(
    ("directory_name", "read"), [("kernels", kernel_cache._read_entry), ("graphs", read_plan)]
)
def test_each_corrupt_entry_is_a_miss(warm_cache, tmp_path, directory_name, read):
    rng = Random(0)
    paths = list_files(warm_cache[0] / directory_name)
    corrupt_path = tmp_path / "entry"
    assert paths
    for path in paths:
        for corrupt in CORRUPTIONS:
            corrupt_path.write_bytes(corrupt(path.read_bytes(), rng))
            if read_cache_entry(corrupt_path, read) is not None:
                # A flipped bit can move a DEFLATE back-reference to an equal run of bytes.
                assert directory_name == "kernels", (path, corrupt.__name__)
                actual = gzip.decompress(corrupt_path.read_bytes())
                assert actual == gzip.decompress(path.read_bytes()), (path, corrupt.__name__)


def test_translation_is_unchanged_after_cached_files_are_corrupted(warm_cache, tmp_path):
    warm_directory, expected = warm_cache
    directory = shutil.copytree(warm_directory, tmp_path / "cache")
    rng = Random(0)
    paths = list_files(directory / "graphs") + list_files(directory / "languages")
    paths += list_files(directory / "kernels")[::KERNEL_SAMPLING_STRIDE]
    for path in paths:
        path.write_bytes(rng.choice(CORRUPTIONS)(path.read_bytes(), rng))

    assert translate_in_new_process(directory) == expected
    assert {path.name for path in directory.iterdir()} == {"graphs", "kernels", "languages"}


def test_concurrent_processes_each_cache_their_own_signature(run_kernel_script):
    values = ["3", "3.5", "3j"]
    processes = [run_kernel_script(f"specialize(2)({value})") for value in values]
    for process in processes:
        get_output(process)

    script = f"f = specialize(2); print(*map(f, [{', '.join(values)}]), f.stats.cache_hits.total())"

    assert get_output(run_kernel_script(script)) == "6 7.0 6j 3"


def test_specializations_from_separate_processes_have_distinct_symbols(run_kernel_script):
    for factor in 2, 5:
        get_output(run_kernel_script(f"specialize({factor})(1)"))

    script = "print(call_both(specialize(2), specialize(5)))"

    assert get_output(run_kernel_script(script)) == "(2, 5)"


def test_kernel_runs_if_the_disk_is_full(run_kernel_script, tmp_path):
    script = (
        "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))\n"
        "print(specialize(2)(3))"
    )

    assert get_output(run_kernel_script(script)) == "6"
    assert not list_files(tmp_path / "cache")


def test_plan_cache_evicts_the_least_recently_used_entries(bundle_directory, tmp_path, monkeypatch):
    graphs_directory = tmp_path / "cache" / "graphs"
    graphs_directory.mkdir(parents=True)
    oldest, older, unrelated = (
        graphs_directory / name for name in (f"{'a' * 32}.zip", f"{'b' * 32}.zip", "notes.zip")
    )
    for access_time, path in enumerate([unrelated, oldest, older]):
        path.write_bytes(bytes(3 << 20))
        os.utime(path, (access_time, access_time))
    monkeypatch.setenv("DRAGOMAN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("DRAGOMAN_MAX_CACHE_MIB", "6")

    LoadedModel.load(load_bundle(bundle_directory), DeviceConfig("cpu", "int8"))

    assert not oldest.exists()
    assert older.exists()
    assert unrelated.exists()
    assert len(list_files(graphs_directory)) == 4


def test_invalid_cache_limit_is_named(bundle_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("DRAGOMAN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("DRAGOMAN_MAX_CACHE_MIB", "2Gi")

    with pytest.raises(InvalidArgument, match="DRAGOMAN_MAX_CACHE_MIB: must be a whole number"):
        LoadedModel.load(load_bundle(bundle_directory), DeviceConfig("cpu", "int8"))
