"""Tensors are named `embedding`, `final_norm`, `head` and `<block>.<role>`, such as `3.gate`.

A matrix has the shape [outputs, inputs]. In a block with experts, `gate`, `up` and `down` stack
all the experts' matrices by rows, as files store them. One expert's rows are an expert slice,
such as `3.gate#17`.
"""

Shapes = dict[str, tuple[int, ...]]


def in_block(name: str) -> bool:
    return "." in name


def expert_slice(name: str, expert: int) -> str:
    return f"{name}#{expert}"


def unsliced(name: str) -> str:
    """Return the stacked tensor that an expert slice belongs to. Other names stay as they are."""
    return name.partition("#")[0]


def role_of(name: str) -> str:
    return unsliced(name).rpartition(".")[2]
