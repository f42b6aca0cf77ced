"""Work out which constant of an ONNX or OpenVINO graph is which tensor of the decoder.

It follows the graph's edges. Names differ between exporters, and do not show how nodes are wired.
"""

from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Literal

from converters.readback.contents import FileTensor
from quantizers.model.decoder import Decoder
from quantizers.model.layers import Attention

OpKind = Literal[
    "lookup", "norm", "scale", "matmul", "bias", "activation", "output_scale",
    "attention", "conv", "recurrence",
]  # fmt: skip


@dataclass(frozen=True, eq=False)
class Op:
    """This is a graph node that helps to identify a tensor. All other nodes are skipped.

    A norm's first input is what it normalises. Experts are one `matmul` for each stack of
    matrices, and the router's ops are not among their inputs. A `recurrence` has as its inputs the
    values, the decay and β.
    """

    kind: OpKind
    inputs: Sequence[frozenset["Op"]]  # for each input, the nearest ops that feed it
    tensor: FileTensor | None = None


def identify_tensors(decoder: Decoder, ops: Sequence[Op]) -> dict[str, FileTensor]:
    """Name the tensors of `ops`, given in topological order. Other graphs raise ValueError."""

    def of_kind(kind: OpKind) -> list[Op]:
        return [op for op in ops if op.kind == kind]

    *matmuls, head = of_kind("matmul")
    outputs = {mixer: matmul for matmul in matmuls if (mixer := _mixer_before(matmul))}
    downs: dict[Op, list[Op]] = {}  # by the norm before them
    for down in (op for op in matmuls if op not in outputs.values() and _nearest(op, "activation")):
        downs.setdefault(dict(_mlp_roles(down))["ffn_norm"], []).append(down)
    mixers = [op for op in ops if op.kind in ("attention", "recurrence")]
    if not len(mixers) == len(downs) == len(outputs):
        raise ValueError("its blocks are not each an attention and a gated feed-forward layer")
    # This finds each op that reads a single other op, by its own kind and that input.
    after: dict[tuple[object, ...], Op]
    after = {(s.kind, *s.inputs[0]): s for s in ops if s.inputs and len(s.inputs[0]) == 1}

    layers = cycle(decoder.layers(Attention))  # surplus blocks are reported by their tensors
    named: list[tuple[str, Op]] = [("embedding", _only(of_kind("lookup"), "embedding"))]
    for index, (mixer, own_downs) in enumerate(zip(mixers, downs.values(), strict=True)):
        if mixer.kind == "attention":
            roles = dict(_attention_roles(next(layers), mixer, outputs[mixer]))
        else:
            roles = dict(_delta_net_roles(mixer, outputs[mixer]))
        down, *shared = sorted(own_downs, key=_rows, reverse=True)  # routed experts are stacked
        roles |= _mlp_roles(down)
        for each in shared[:1]:
            roles |= {f"shared_{role}": op for role, op in _mlp_roles(each) if role != "ffn_norm"}
        for output, norm in (("o", "attn_post_norm"), ("down", "ffn_post_norm")):
            if bias := after.get(("bias", roles.get(output))):
                roles[f"{output}_bias"] = bias
            if op := after.get(("norm", bias or roles.get(output))):
                roles[norm] = op
        for op in matmuls:
            if op not in roles.values() and roles["ffn_norm"] in _nearest(op, "norm"):
                roles["shared_router" if shared and _rows(op) == 1 else "router"] = op
        named += [(f"{index}.{role}", op) for role, op in roles.items()]
    named += [(f"{index}.output_scale", op) for index, op in enumerate(of_kind("output_scale"))]
    named += [("final_norm", _producer(head, "norm")), ("head", head)]

    fused: dict[Op, list[str]] = {}
    for name, op in named:
        fused.setdefault(op, []).append(name)
    if surplus := sum(op.kind in ("matmul", "bias") and op not in fused for op in ops):
        raise ValueError(f"it has {surplus} matrices or biases that the source has no place for")
    tensors: dict[str, FileTensor] = {}
    for op, names in fused.items():
        tensors |= _with_input_scales(op).split_rows(decoder, names)
    return tensors


def _rows(op: Op) -> int:
    return op.tensor.shape[0] if op.tensor else 0


def _mixer_before(matmul: Op) -> Op | None:
    """Return the attention or the recurrence whose output projection this is, if it is one."""
    normed = (op for norm in _nearest(matmul, "norm") for op in norm.inputs[0])
    recurrences = [op for op in normed if op.kind == "recurrence"]
    found = _nearest(matmul, "attention") or recurrences
    return _only(found, "attention before a matmul") if found else None


def _delta_net_roles(recurrence: Op, out: Op) -> Iterator[tuple[str, Op]]:
    def before_activation(ops: Iterable[Op], what: str) -> Op:
        inputs = (op.inputs[0] if op.kind == "activation" else [op] for op in ops)
        return _only(set().union(*inputs), what)

    conv, decay, beta = (
        before_activation(each, "input of a recurrence") for each in recurrence.inputs
    )
    yield from {"conv": conv, "decay": decay, "beta": beta, "out": out}.items()
    yield from _projection("alpha", _producer(decay, "bias"))
    yield "qkv", (qkv := _producer(conv, "matmul"))
    yield "attn_norm", _producer(qkv, "norm")
    yield "state_norm", _producer(out, "norm")
    yield "z", before_activation(_nearest(out, "activation", "matmul"), "z in a block")


def _attention_roles(layer: Attention, attention: Op, o: Op) -> Iterator[tuple[str, Op]]:
    """Yield the role and the op of attention's tensors, walking back from its inputs."""
    previous = None
    for role, candidates in zip("qkv", attention.inputs, strict=False):
        # Where the three are one fused matmul, only the first input need be given.
        op = _only(candidates or attention.inputs[0], f"{role} in a block")
        if op.kind == "norm":
            if role != "v" or (op.tensor and (op.tensor.values() != 1).any()):
                yield f"{role}_norm", op
            op = _only(op.inputs[0], f"{role} before its norm")
        if role in layer.input_projections:
            op = yield from _projection(role, op)
        elif op is not previous:
            raise ValueError("its values do not come from its keys' matrix")
        previous = op
    yield "attn_norm", _producer(op, "norm")
    yield "o", o


def _mlp_roles(down: Op) -> Iterator[tuple[str, Op]]:
    activation = _producer(down, "activation")
    gate = yield from _projection("gate", _only(_nearest(activation, "matmul", "bias"), "gate"))
    yield "ffn_norm", _producer(gate, "norm")
    others = {op for op in _nearest(down, "matmul", "bias") if gate not in (op, *op.inputs[0])}
    yield from _projection("up", _only(others or {gate}, "up in a block"))
    yield "down", down


def _projection(role: str, op: Op) -> Generator[tuple[str, Op], None, Op]:
    """Yield a projection's bias, if it has one, and its matmul. Return the matmul."""
    if op.kind == "bias":
        yield f"{role}_bias", op
        op = _producer(op, "matmul")
    yield role, op
    return op


def _scales(op: Op) -> list[Op]:
    """Return the ops that multiply its input by a vector. AWQ adds those that it cannot fold."""
    candidates = [each for each in op.inputs[0] if each.kind == "scale"] if op.inputs else []
    return [*candidates, *(further for each in candidates for further in _scales(each))]


def _nearest(op: Op, *kinds: OpKind) -> list[Op]:
    """Return the ops of these kinds that feed its first input, looking through any scales."""
    return [each for s in (op, *_scales(op)) for each in s.inputs[0] if each.kind in kinds]


def _producer(op: Op, kind: OpKind) -> Op:
    return _only(_nearest(op, kind), f"{kind} before a {op.kind}")


def _only(candidates: Collection[Op], what: str) -> Op:
    if len(candidates) != 1:
        raise ValueError(f"it has {len(candidates) or 'no'} {what}")
    return next(iter(candidates))


def _with_input_scales(op: Op) -> FileTensor:
    """Return the op's tensor, with the scales on its input folded into the columns."""
    if not (tensor := op.tensor):
        raise ValueError(f"it has a {op.kind} in place of a matrix")
    for scale in _scales(op) if op.kind == "matmul" else ():
        assert scale.tensor
        tensor = tensor.scale_columns(scale.tensor.values().numpy())
    return tensor
