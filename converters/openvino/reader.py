"""How a saved OpenVINO model stores its matrices."""

from pathlib import Path

import openvino as ov

MODEL_FILE = "openvino_model.xml"


def matrix_constants(model: ov.Model) -> list[ov.Node]:
    """The constant behind each product and each lookup of token ids."""
    found = {}
    for node in model.get_ordered_ops():
        port = {"MatMul": 1, "Gather": 0}.get(node.get_type_name())
        if port is None:
            continue
        origin = node.input_value(port).get_node()
        while origin.get_type_name() in ("Convert", "Reshape", "Multiply", "Subtract"):
            origin = origin.input_value(0).get_node()
        if origin.get_type_name() == "Constant" and len(origin.shape) > 1:
            found[origin.get_friendly_name()] = origin
    return list(found.values())


def matrix_types(path: Path) -> dict[str, str]:
    """Such as `int4_sym_g32`, by the constants' names."""

    def type_name(constant: ov.Node) -> str:
        kind = constant.get_element_type()
        if kind.is_real():
            return f"fp{kind.bitwidth}"
        group = f"_g{constant.shape[2]}" if len(constant.shape) == 3 else ""
        return f"int{kind.bitwidth}_{'sym' if kind.is_signed() else 'asym'}{group}"

    constants = matrix_constants(ov.Core().read_model(path))
    return {constant.get_friendly_name(): type_name(constant) for constant in constants}
