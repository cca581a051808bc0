"""The compiler's entry point."""

from dataclasses import replace

from dragoman.bundle.loader import Bundle
from dragoman.runtime.compiler.cpu_lowering import lower_for_cpu
from dragoman.runtime.compiler.cuda_lowering import lower_for_cuda
from dragoman.runtime.compiler.graph import load_graph
from dragoman.runtime.compiler.partitioning import partition_graph
from dragoman.runtime.device import DeviceConfig
from dragoman.runtime.execution_plan import ExecutionPlan, PlanStage


def compile_plan(bundle: Bundle, graph_file: str, device_config: DeviceConfig) -> ExecutionPlan:
    """Load the bundle's `graph_file`, fold its constants, and lower it for `device_config`."""
    graph = load_graph(bundle.directory / graph_file)
    if device_config.device == "cpu":
        plan = partition_graph(lower_for_cpu(graph, bundle, device_config))
    else:
        variants = lower_for_cuda(graph, bundle.manifest.vocabulary, device_config.precision)
        stages = [
            PlanStage(variant.inputs, variant.outputs, graph=variant.serialize_model())
            for variant in variants
        ]
        plan = ExecutionPlan(stages)
    return replace(plan, cache_specs=graph.get_cache_specs())
