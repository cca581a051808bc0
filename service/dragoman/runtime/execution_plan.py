"""The compiler's output, a list of ONNX subgraphs and kernel calls, and its file format."""

import zipfile
from dataclasses import dataclass, field, replace
from typing import IO, Any

import safetensors.numpy
from pydantic import TypeAdapter

from dragoman.bundle.manifest import CacheSpec

METADATA_FILENAME = "plan.json"
CONSTANTS_FILENAME = "constants.safetensors"


@dataclass(frozen=True)
class PlanStage:
    """One kernel call, or one ONNX Runtime session.

    Attributes:
        inputs: The names of the values that it reads. "" is an omitted optional input.
        outputs: The names of the values that it produces.
        operator_name: A key of `OPERATOR_FACTORIES`, or "" if the stage runs `graph` in a session.
        attributes: The keyword arguments of the kernel's factory.
        graph: A serialized ONNX model: the whole stage, or a kernel's matrix multiplication.
    """

    inputs: list[str]
    outputs: list[str]
    operator_name: str = ""
    attributes: dict[str, int | float] = field(default_factory=dict)
    graph: bytes = b""

    def copy_without_graph(self) -> PlanStage:
        return replace(self, graph=b"")


@dataclass(frozen=True)
class ExecutionPlan:
    """A graph compiled for one device and precision.

    Attributes:
        stages: On the CPU, the stages in execution order. On CUDA, the variants of the whole graph.
        constants: The arrays that kernel calls take as inputs, by name.
        cache_specs: The state cache tensors that the graph's inputs declare.
    """

    stages: list[PlanStage]
    constants: dict[str, Any] = field(default_factory=dict)
    cache_specs: list[CacheSpec] = field(default_factory=list)

    @property
    def weight_bytes(self) -> int:
        """The size of the graphs and the constants, which is nearly that of the plan's file."""
        graph_bytes = sum(len(stage.graph) for stage in self.stages)
        return graph_bytes + sum(int(constant.nbytes) for constant in self.constants.values())


_PLAN_ADAPTER = TypeAdapter(ExecutionPlan)


def write_plan(plan: ExecutionPlan, file: IO[bytes]) -> None:
    """Write `plan` as a zip archive, whose checksums let `read_plan` detect corruption."""
    binary_fields: Any = {"stages": {"__all__": {"graph"}}, "constants": True}
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(METADATA_FILENAME, _PLAN_ADAPTER.dump_json(plan, exclude=binary_fields))
        archive.writestr(CONSTANTS_FILENAME, safetensors.numpy.save(plan.constants))
        for index, stage in enumerate(plan.stages):
            archive.writestr(f"{index}.onnx", stage.graph)


def read_plan(file: IO[bytes]) -> ExecutionPlan:
    """Read an archive from `write_plan`. A corrupt one can raise any exception."""
    with zipfile.ZipFile(file) as archive:
        plan = _PLAN_ADAPTER.validate_json(archive.read(METADATA_FILENAME))
        constants = safetensors.numpy.load(archive.read(CONSTANTS_FILENAME))
        stages = [
            replace(stage, graph=archive.read(f"{index}.onnx"))
            for index, stage in enumerate(plan.stages)
        ]
    return replace(plan, stages=stages, constants=constants)
