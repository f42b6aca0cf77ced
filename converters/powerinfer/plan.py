"""This module decides which models PowerInfer can run, and names the tensors of their files."""

from dataclasses import replace

from converters.checkpoint.source import Source
from converters.errors import InputError
from converters.export.plan import FilePlan
from converters.gguf.architectures import ARCHITECTURES, LLAMA
from converters.gguf.blocks import QTYPES
from converters.gguf.presets import head_type
from converters.gguf.vocabulary import pre_tokenizer
from quantizers.model.layers import MLP, Attention
from quantizers.qtypes.qtype import QuantType

BLOCK_TENSORS = {
    "attn_norm": "attn_norm",
    "attn_q": "q",
    "attn_k": "k",
    "attn_v": "v",
    "attn_output": "o",
    "ffn_norm": "ffn_norm",
    "ffn_gate": "gate",
    "ffn_up": "up",
    "ffn_down_t": "down",
    "fc1": "fc1",
    "fc2": "fc2",
}
# The engine takes a dimension up to this size for attention heads, and runs the wrong kernel on it.
MAX_HEADS = 1000
GPU_SPLIT_NEURONS = 256


def file_tensors(blocks: int, head: str = "head") -> dict[str, str]:
    """Map the file's tensor names to ours. The engine needs a head even if the model ties it."""
    return {
        "token_embd.weight": "embedding",
        **{
            f"blk.{index}.{name}.weight": f"{index}.{role}"
            for index in range(blocks)
            for name, role in BLOCK_TENSORS.items()
        },
        "output_norm.weight": "final_norm",
        "output.weight": head,
    }


def predictor_qtype(type_name: str, rank: int) -> QuantType | None:
    return QTYPES[type_name] if type_name in QTYPES and rank % 32 == 0 else None


def typed_plan(source: Source, type_name: str) -> FilePlan:
    decoder, tokenizer = source.decoder, source.tokenizer
    if cause := _unsupported_reason(source, type_name):
        raise InputError(f"PowerInfer cannot run {source.name}: {cause}. Choose another format.")
    warnings = []
    if len(tokenizer.stops) > 1:
        first = tokenizer.token_string(tokenizer.stops[0])
        warnings.append(f"PowerInfer's own programs stop on {first} alone.")
    if (ffn := decoder.common(MLP, "intermediate")) % GPU_SPLIT_NEURONS:
        warnings.append(
            f"PowerInfer shares neurons with a GPU in runs of {GPU_SPLIT_NEURONS}, which do not "
            f"divide {ffn}, so it can compute them on the CPU only."
        )
    qtypes = {}
    if type_name in QTYPES:
        for name in decoder.matrices():
            qtypes[name] = replace(QTYPES[type_name], transposed=name.endswith(".down"))
        qtypes[decoder.head] = QTYPES[head_type(type_name, decoder.hidden)]
    return FilePlan(qtypes, tuple(warnings))


def _unsupported_reason(source: Source, type_name: str) -> str | None:
    decoder, rope = source.decoder, source.decoder.global_rope
    ffn, head_size = decoder.common(MLP, "intermediate"), decoder.common(Attention, "head_size")
    width, neurons = (32, 32) if type_name in QTYPES else (8, 1)
    if ARCHITECTURES.get(source.family.name) is not LLAMA:
        return f"it has no {source.family.name} architecture"
    if ffn <= MAX_HEADS:
        return f"it needs an intermediate_size over {MAX_HEADS}, not {ffn}"
    if decoder.hidden % width or ffn % neurons:
        return (
            f"for {type_name} it needs a hidden_size that is a multiple of {width}, and an "
            f"intermediate_size of {neurons}"
        )
    if not rope.size == head_size == decoder.hidden / decoder.common(Attention, "heads"):
        return "it needs heads that fill hidden_size, and that are rotated whole"
    if rope.divisors and not rope.linear_factor:
        return "it has no RoPE scaling of this kind"
    pre = pre_tokenizer(source.tokenizer)
    if pre not in ("default", "gpt-2", "smollm"):
        return f"it cannot split text as {source.tokenizer.pre_tokenizer_name}'s tokenizer does"
    added = source.tokenizer.backend.get_added_tokens_decoder().values()
    if word := next((token.content for token in added if not token.special), None):
        return f"it prints nothing for an added token such as {word!r}"
    if pre == "default" and not source.tokenizer.adds_prefix_space:
        return "it puts a space before the text, and this tokenizer does not"
    return None
