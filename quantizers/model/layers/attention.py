"""This is causal grouped-query attention, with the variations that the families have."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from quantizers.kernels.matmul import chunks
from quantizers.model.layers.base import Layer, ScalePair
from quantizers.model.names import Shapes
from quantizers.model.params import Params, rms_norm, soft_cap
from quantizers.model.rope import Rope
from quantizers.model.state import Shared

QUERY_CHUNK = 128


@dataclass
class KVCache:
    keys_and_values: Tensor  # [2, sequences, kv_heads, length, head_size]
    cos: Tensor
    sin: Tensor
    position: int = 0


@dataclass(frozen=True, kw_only=True)
class Attention(Layer):
    norm = "attn_norm"
    output_projection = "o"

    heads: int
    kv_heads: int
    head_size: int
    rope: Rope
    window: int | None = None  # a sliding window of so many positions, the token's own included
    qkv_bias: bool = False
    o_bias: bool = False
    qk_norm: bool = False  # each query and key head is normalized before it is rotated
    attention_scale: float | None = None  # of the scores, if not 1/√head_size
    score_cap: float | None = None  # scores become cap · tanh(score / cap)
    output_gate: bool = False  # each head's rows of q are followed by those of a sigmoid gate
    # Given β and a length, a query is multiplied by 1 + β · ln(1 + ⌊position / length⌋).
    temperature: tuple[float, int] | None = None
    sinks: bool = False  # each head has one more score, which has no value
    v_norm: bool = False  # each value head is normalized, without a weight
    k_eq_v: bool = False  # it has no v, and k's output gives the values too
    # One layer leaves its keys and values for later ones of its kind, which have no k or v.
    shares_kv: bool = False
    reuses_kv: bool = False

    @property
    def input_projections(self) -> tuple[str, ...]:
        return ("q",) if self.reuses_kv else ("q", "k") if self.k_eq_v else ("q", "k", "v")

    @property
    def kv_name(self) -> str:
        return f"kv {self.window} {self.head_size}"

    @property
    def scale(self) -> float:
        return self.attention_scale or float(self.head_size**-0.5)

    def own_shapes(self) -> Shapes:
        width, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        rows = {"q": 2 * width if self.output_gate else width, "k": keys, "v": keys}
        rows = {role: rows[role] for role in self.input_projections}
        shapes: Shapes = {role: (count, self.hidden) for role, count in rows.items()}
        if self.qkv_bias:
            shapes |= {f"{role}_bias": (count,) for role, count in rows.items()}
        if self.qk_norm:
            shapes |= {f"{role}_norm": (self.head_size,) for role in self.score_heads()}
        if self.sinks:
            shapes["sinks"] = (self.heads,)
        shapes["o"] = (self.hidden, width)
        return shapes | {"o_bias": (self.hidden,)} if self.o_bias else shapes

    def shared_widths(self) -> dict[str, int]:
        return {self.kv_name: 2 * self.kv_heads * self.head_size} if self.shares_kv else {}

    def scale_pairs(self) -> list[ScalePair]:
        if self.v_norm or "v" not in self.input_projections:
            return super().scale_pairs()
        # The output is a weighted sum of values, so a scale passes from v through to o.
        heads = (self.kv_heads, self.heads)
        pairs = [*super().scale_pairs(), ScalePair("v", ("o",), heads)]
        return pairs if self.qk_norm else [*pairs, ScalePair("k", ("q",), heads, True)]

    def score_heads(self) -> dict[str, int]:
        return {"q": self.heads} if self.reuses_kv else {"q": self.heads, "k": self.kv_heads}

    def flops(self, context: int) -> int:
        return super().flops(context) + 2 * context * self.heads * self.head_size

    def new_cache(self, sequences: int, length: int, like: Tensor) -> KVCache:
        cos, sin = self.rope.rotation(length)
        shape = (2, sequences, self.kv_heads, length, self.head_size)
        return KVCache(like.new_empty(shape), cos.to(like), sin.to(like))

    def cache_bytes(self, length: int, dtype: torch.dtype) -> int:
        return 2 * length * self.kv_heads * self.head_size * dtype.itemsize

    def inner(
        self, params: Params, x: Tensor, shared: Shared, cache: KVCache | None = None
    ) -> Tensor:
        if cache:
            cos, sin = cache.cos[cache.position], cache.sin[cache.position]
        else:
            cos, sin = self.rope.rotation(x.shape[1])
        q = _split_heads(params.project("q", x), self.heads)
        if self.output_gate:
            q, gate = q.chunk(2, dim=-1)
        if self.qk_norm:
            q = rms_norm(q, params["q_norm"], self.epsilon)
        q = self.rope.rotate(q, cos, sin)
        if self.temperature:
            beta, length = self.temperature
            positions = torch.arange(x.shape[1])[:, None] + (cache.position if cache else 0)
            q = q * (1 + beta * (positions // length).log1p()).to(q)
        if self.reuses_kv:
            k, v = _split_heads(shared[self.kv_name].to(q), self.kv_heads).chunk(2, dim=-1)
        else:
            k, v = self._keys_and_values(params, x, cos, sin)
        if self.shares_kv:
            shared[self.kv_name] = torch.cat([k, v], dim=-1).transpose(1, 2).flatten(2).float()
        sinks = params["sinks"].view(self.kv_heads, -1) if self.sinks else None
        output = self._decode(q, k, v, sinks, cache) if cache else self._attend(q, k, v, sinks)
        return (output * gate.sigmoid() if self.output_gate else output).transpose(1, 2).flatten(2)

    def _keys_and_values(
        self, params: Params, x: Tensor, cos: Tensor, sin: Tensor
    ) -> tuple[Tensor, Tensor]:
        k = _split_heads(params.project("k", x), self.kv_heads)
        v = k if self.k_eq_v else _split_heads(params.project("v", x), self.kv_heads)
        if self.qk_norm:
            k = rms_norm(k, params["k_norm"], self.epsilon)
        if self.v_norm:
            v = rms_norm(v, v.new_ones(()), self.epsilon)
        return self.rope.rotate(k, cos, sin), v

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        """Attend over whole sequences. Each argument is [sequences, heads, tokens, head_size]."""
        length = q.shape[2]
        window = min(length, self.window or length)
        visible = q.new_ones(length, length, dtype=torch.bool).tril().triu(1 - window)
        # torch's fused attention has no soft cap or sinks, and bfloat16 gains it nothing on a CPU.
        if not (self.score_cap or self.sinks or (q.is_cpu and q.dtype == torch.bfloat16)):
            mask = visible if window < length else None
            return scaled_dot_product_attention(
                q, k, v, mask, is_causal=mask is None, scale=self.attention_scale, enable_gqa=True
            )
        grouped, outputs = (q * self.scale).unflatten(1, (k.shape[1], -1)), []
        for chunk in chunks(length, 1, QUERY_CHUNK):
            queries, past = grouped[..., chunk, :], slice(chunk.stop)
            scores = (queries.flatten(2, 3) @ k[:, :, past].mT).unflatten(2, queries.shape[2:4])
            scores = soft_cap(scores, self.score_cap).add_(visible[chunk, past].to(q.dtype).log_())
            probs = _softmax(scores, None if sinks is None else sinks[..., None])
            outputs.append((probs.flatten(2, 3) @ v[:, :, past]).view(queries.shape))
        return torch.cat(outputs, dim=3).flatten(1, 2)

    def _decode(
        self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, cache: KVCache
    ) -> Tensor:
        """Add one token to the cache, and attend from it."""
        cache.keys_and_values[0, :, :, cache.position] = k[:, :, 0]
        cache.keys_and_values[1, :, :, cache.position] = v[:, :, 0]
        cache.position += 1
        start = max(0, cache.position - (self.window or cache.position))
        keys, values = cache.keys_and_values[:, :, :, start : cache.position]
        # The query heads that share a key head are treated as tokens, so no key is copied.
        queries = q.reshape(len(q), self.kv_heads, -1, self.head_size)
        if self.score_cap or self.sinks:
            scores = soft_cap(queries @ keys.mT * self.scale, self.score_cap)
            output = _softmax(scores, sinks) @ values
        else:
            output = scaled_dot_product_attention(queries, keys, values, scale=self.attention_scale)
        return output.reshape(q.shape)


def _softmax(scores: Tensor, sinks: Tensor | None) -> Tensor:
    if sinks is None:
        return scores.softmax(-1)
    return torch.cat([scores, sinks.expand(scores.shape[:-1])[..., None]], -1).softmax(-1)[..., :-1]


def _split_heads(x: Tensor, heads: int) -> Tensor:
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)
