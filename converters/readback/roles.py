"""Which of a graph's constants is which of the decoder's tensors.

It goes by what feeds what. Names differ from one exporter to the next, and say nothing of wiring.
"""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from converters.readback.contents import FileTensor, split_rows
from quantizers.model.decoder import Decoder

Kind = Literal["lookup", "norm", "scale", "product", "bias", "attention", "activation"]


@dataclass(frozen=True, eq=False)
class Step:
    """A node that tells a role. All others are looked through.

    A norm's first input is what it normalises. Experts are one `product` for each stack of
    matrices, and the router's steps are among the inputs of neither.
    """

    kind: Kind
    inputs: Sequence[frozenset["Step"]]  # for each, the nearest steps that it comes from
    tensor: FileTensor | None = None


def named_tensors(decoder: Decoder, steps: Sequence[Step]) -> dict[str, FileTensor]:
    """`steps` are in the order of computation. Raises ValueError if they are no decoder's."""

    def of_kind(kind: Kind) -> list[Step]:
        return [step for step in steps if step.kind == kind]

    *products, head = of_kind("product")
    readers = {_feeder(p, "attention"): p for p in products if _nearest(p, "attention")}
    downs = [product for product in products if _nearest(product, "activation")]
    attentions = of_kind("attention")
    if not len(attentions) == len(downs) == len(readers):
        raise ValueError("its blocks are not each an attention and a gated feed-forward layer")
    # What takes a step's output and nothing else.
    after = {(s.kind, *s.inputs[0]): s for s in steps if s.inputs and len(s.inputs[0]) == 1}

    named: list[tuple[str, Step]] = [("embedding", _only(of_kind("lookup"), "embedding"))]
    for index, (attention, down) in enumerate(zip(attentions, downs, strict=True)):
        parts = dict(_block(attention, readers[attention], down))
        for writer, norm in (("o", "attn_post_norm"), ("down", "ffn_post_norm")):
            if bias := after.get(("bias", parts[writer])):
                parts[f"{writer}_bias"] = bias
            if step := after.get(("norm", bias or parts[writer])):
                parts[norm] = step
        for step in products:
            if step not in parts.values() and parts["ffn_norm"] in _nearest(step, "norm"):
                parts["router"] = step
        named += [(f"{index}.{part}", step) for part, step in parts.items()]
    named += [("final_norm", _feeder(head, "norm")), ("head", head)]

    stacks: dict[Step, list[str]] = {}
    for name, step in named:
        stacks.setdefault(step, []).append(name)
    weighted = (*of_kind("product"), *of_kind("bias"))
    if surplus := sum(step not in stacks for step in weighted):
        raise ValueError(f"it has {surplus} matrices or biases that the source has no place for")
    tensors: dict[str, FileTensor] = {}
    for step, names in stacks.items():
        tensors |= split_rows(decoder, names, _folded(step))
    return tensors


def _block(attention: Step, o: Step, down: Step) -> Iterator[tuple[str, Step]]:
    for part, found in zip("qkv", attention.inputs, strict=False):
        # Where the three are one product, only the first input need be given.
        step = _only(found or attention.inputs[0], f"{part} in a block")
        if step.kind == "norm":
            yield f"{part}_norm", step
            step = _only(step.inputs[0], f"{part} before its norm")
        step = yield from _biased(part, step)
    yield "attn_norm", _feeder(step, "norm")
    yield "o", o
    gate = yield from _biased("gate", _only(_linear_before(_feeder(down, "activation")), "gate"))
    yield "ffn_norm", _feeder(gate, "norm")
    others = {each for each in _linear_before(down) if gate not in (each, *each.inputs[0])}
    yield from _biased("up", _only(others or {gate}, "up in a block"))
    yield "down", down


def _biased(part: str, step: Step) -> Generator[tuple[str, Step], None, Step]:
    """Returns the product."""
    if step.kind == "bias":
        yield f"{part}_bias", step
        step = _feeder(step, "product")
    yield part, step
    return step


def _linear_before(step: Step) -> list[Step]:
    return _nearest(step, "product") + _nearest(step, "bias")


def _scales(step: Step) -> list[Step]:
    """Those that multiply its input by a vector, as AWQ leaves them where it cannot fold one."""
    found = [each for each in step.inputs[0] if each.kind == "scale"] if step.inputs else []
    return [*found, *(further for each in found for further in _scales(each))]


def _nearest(step: Step, kind: Kind) -> list[Step]:
    return [each for s in (step, *_scales(step)) for each in s.inputs[0] if each.kind == kind]


def _feeder(step: Step, kind: Kind) -> Step:
    return _only(_nearest(step, kind), f"{kind} before a {step.kind}")


def _only(found: Sequence[Step] | frozenset[Step] | set[Step], what: str) -> Step:
    if len(found) != 1:
        raise ValueError(f"it has {len(found) or 'no'} {what}")
    return next(iter(found))


def _folded(step: Step) -> FileTensor:
    if not (tensor := step.tensor):
        raise ValueError(f"it has a {step.kind} in place of a matrix")
    for scale in _scales(step) if step.kind == "product" else ():
        assert scale.tensor
        tensor = tensor.times(scale.tensor.values().numpy())
    return tensor
