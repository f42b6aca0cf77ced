"""The forward pass holds one block's weights at a time.

The residual stream is float32, and matmuls run in the type that the block was loaded in. All work
runs on the device where `Weights` puts its tensors. Tensors that grow with the text lie wherever
`Allocate` puts them, which may be a mapped file, and are moved to that device a batch at a time.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from quantizers.kernels.matmul import Matmul, chunks, linear
from quantizers.model.decoder import Block, Decoder
from quantizers.model.names import unsliced
from quantizers.model.params import Params, rms_norm, soft_cap
from quantizers.model.state import EMBEDDINGS, IDS, BlockState

Weights = Callable[[str], Tensor]  # returns the tensor or expert slice of that name
Tick = Callable[[], None]  # advances a progress bar
Allocate = Callable[[Sequence[int], torch.dtype], Tensor]  # like torch.empty

BATCH_TOKENS, GPU_BATCH_TOKENS = 2048, 8192


def block_weights(weights: Weights, index: int) -> Weights:
    """Return the weights of one block, by their roles."""
    return lambda role: weights(f"{index}.{role}")


def load_block(
    block: Block, weights: Weights, dtype: torch.dtype, matmul: Matmul = linear
) -> Params:
    """Convert a block's tensors to `dtype`. Experts stay as stored, so they take no memory."""
    stored = {name: weights(name) for layer in block for name in layer.sliced_shapes()}
    converted = {n: t.to(dtype) for n, t in stored.items() if n == unsliced(n) or t.ndim == 1}
    return Params(stored | converted, matmul)


def batches(sequences: Tensor, device: torch.device | None = None) -> list[slice]:
    """Split the sequences into batches that stay near a CPU's cache, or that keep a GPU busy.

    Some statistics depend on the batches. So name the `device` that computes them, if the sequences
    may lie elsewhere.
    """
    tokens = BATCH_TOKENS if (device or sequences.device).type == "cpu" else GPU_BATCH_TOKENS
    return list(chunks(len(sequences), sequences.shape[1], tokens))


def in_memory(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype)


def initial_state(decoder: Decoder, ids: Tensor, embeddings: Tensor) -> BlockState:
    """Return the state that enters the first block, given the tokens' rows of the embedding."""
    residual = embeddings.float() * decoder.embedding_scale
    widths = dict(item for layer in decoder.all_layers for item in layer.shared_widths().items())
    shared = {name: residual.new_zeros(*ids.shape, width) for name, width in widths.items()}
    for name, values in ((EMBEDDINGS, residual), (IDS, ids[..., None])):
        if name in shared:
            shared[name].copy_(values)
    return BlockState(residual, shared)


def embed(decoder: Decoder, weights: Weights, ids: Tensor) -> BlockState:
    return initial_state(decoder, ids, weights("embedding")[ids])


def embed_in_batches(
    decoder: Decoder, weights: Weights, sequences: Tensor, allocate: Allocate
) -> BlockState:
    """Return `embed` of a text whose state may not fit in memory."""
    table = weights("embedding")
    one_token = initial_state(decoder, sequences[:1, :1], table[None, :1])
    state = one_token.map(lambda t: allocate((*sequences.shape, t.shape[-1]), torch.float32))
    for batch in batches(sequences):
        state[batch] = initial_state(decoder, sequences[batch], table[sequences[batch]])
    return state


def run_block(block: Block, params: Params, state: BlockState) -> BlockState:
    for layer in block:
        state = layer.forward(params, state).state
    return state


@torch.no_grad()
def final_states(
    decoder: Decoder,
    weights: Weights,
    sequences: Tensor,
    tick: Tick,
    dtype: torch.dtype = torch.float32,
    matmul: Matmul = linear,
) -> Tensor:
    """Return the head's float32 inputs for sequences of ids. It ticks for each in each block."""
    state = embed(decoder, weights, sequences)
    for index, block in enumerate(decoder.blocks):
        params = load_block(block, block_weights(weights, index), dtype, matmul)
        for batch in batches(sequences):
            state[batch] = run_block(block, params, state[batch])
            for _ in sequences[batch]:
                tick()
    return rms_norm(state.residual, weights("final_norm").float(), decoder.epsilon)


@torch.no_grad()
def logits(decoder: Decoder, weights: Weights, states: Tensor, matmul: Matmul = linear) -> Tensor:
    head = weights(decoder.head)
    scores = states.new_empty(*states.shape[:-1], decoder.vocab, dtype=torch.float32)
    for rows in chunks(*head.shape):
        scores[..., rows] = matmul(states, head[rows])
    return scale_and_cap(decoder, scores)


def scale_and_cap(decoder: Decoder, scores: Tensor) -> Tensor:
    """Turn the head's output into logits."""
    scaled = scores if decoder.logit_divisor == 1 else scores / decoder.logit_divisor
    return soft_cap(scaled, decoder.logit_cap)


def scale_and_cap_derivative(decoder: Decoder, logits: Tensor) -> Tensor | float:
    """Return the derivative of `scale_and_cap` where it gave these logits, which it overwrites."""
    cap = decoder.logit_cap
    return (1 - logits.div_(cap).square_() if cap else 1) / decoder.logit_divisor


def head_backward(
    head: Tensor, grad_output: Tensor, dtype: torch.dtype, matmul: Matmul = linear
) -> Tensor:
    """Return the gradient at the head's input, given that at its output."""
    grad_input = grad_output.new_zeros(len(grad_output), head.shape[1])
    for rows in chunks(*head.shape):
        grad_input += matmul(grad_output[:, rows].to(dtype), head[rows].T)
    return grad_input.to(dtype)
