"""A builder with which ONNX nodes can be written as nested expressions."""

from collections.abc import Sequence
from itertools import count
from typing import Any

from onnx import NodeProto, helper

from dragoman.bundle.manifest import CUSTOM_OP_DOMAIN
from dragoman.runtime.compiler.graph import Array


class GraphBuilder:
    """Collects nodes and constants.

    An operand is the name of a value, or an array, which becomes a constant. An output name of ""
    is replaced with a generated one. Each method returns the names of the node's outputs.
    """

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: dict[str, Array] = {}
        self._name_counter = count()

    def add_op(
        self, op_type: str, *operands: str | Array, output_name: str = "", **attributes: Any
    ) -> str:
        """Add a standard ONNX node with one output."""
        return self.add_node(op_type, operands, [output_name], **attributes)[0]

    def add_operator_call(
        self,
        operator_name: str,
        operands: Sequence[str | Array],
        output_names: Sequence[str],
        **attributes: Any,
    ) -> list[str]:
        """Add a call of a CPU operator. `operator_name` is a key of `OPERATOR_FACTORIES`."""
        return self.add_node(
            operator_name, operands, output_names, domain=CUSTOM_OP_DOMAIN, **attributes
        )

    def add_node(
        self,
        op_type: str,
        operands: Sequence[str | Array],
        output_names: Sequence[str],
        **attributes: Any,
    ) -> list[str]:
        """Add a node with any number of outputs."""
        inputs = [
            operand if isinstance(operand, str) else self._add_constant(operand)
            for operand in operands
        ]
        outputs = [name or self._generate_name() for name in output_names]
        self.nodes.append(helper.make_node(op_type, inputs, outputs, **attributes))
        return outputs

    def _add_constant(self, value: Array) -> str:
        name = self._generate_name()
        self.constants[name] = value
        return name

    def _generate_name(self) -> str:
        return f"lowered_{next(self._name_counter)}"
