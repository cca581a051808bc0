"""The on-disk cache of execution plans, under DRAGOMAN_CACHE."""

from functools import partial

import onnxruntime as ort
from llvmlite.binding import get_host_cpu_features

from dragoman.bundle.loader import Bundle
from dragoman.files.disk_cache import (
    compute_cache_key,
    evict_cache_entries,
    get_cache_directory,
    get_max_cache_bytes,
    read_cache_entry,
    write_cache_entry,
)
from dragoman.jit.module_fingerprint import compute_module_fingerprint
from dragoman.runtime.device import DeviceConfig
from dragoman.runtime.execution_plan import ExecutionPlan, read_plan, write_plan


def load_or_compile_plan(
    bundle: Bundle, graph_file: str, device_config: DeviceConfig, save_plan: bool
) -> ExecutionPlan:
    """Return the cached plan of `graph_file`, or compile it if that is missing or corrupt.

    A compiled plan is cached if `save_plan` is true and it fits. Older entries are evicted for it.
    """
    cache_key = _compute_plan_key(bundle, graph_file, device_config)
    path = get_cache_directory() / "graphs" / f"{cache_key}.zip"
    if plan := read_cache_entry(path, read_plan):
        return plan

    # The compiler imports onnx, which is slow and which a warm start does not need.
    from dragoman.runtime.compiler.plan_compiler import compile_plan

    plan = compile_plan(bundle, graph_file, device_config)
    max_remaining_bytes = get_max_cache_bytes() - plan.weight_bytes
    if save_plan and max_remaining_bytes >= 0:
        evict_cache_entries(max_remaining_bytes)
        write_cache_entry(path, partial(write_plan, plan))
    return plan


def _compute_plan_key(bundle: Bundle, graph_file: str, device_config: DeviceConfig) -> str:
    key_parts = (
        *bundle.manifest.sha256.values(),
        graph_file,
        device_config.device,
        device_config.precision,
        # This module's imports include the compiler and the plan's file format.
        compute_module_fingerprint(__name__),
        # These two determine the int8 quantization levels, and a cache may move between hosts.
        ort.__version__,
        get_host_cpu_features().flatten(),
    )
    return compute_cache_key(key_parts)
