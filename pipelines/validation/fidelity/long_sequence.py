"""The `long` check's sequence passes the sliding window and longrope's switch."""

from itertools import cycle, islice

from converters.checkpoint.source import Source
from converters.files import read_text
from pipelines.validation.probe import LONG_STEPS
from pipelines.validation.reference import KINDS, SHIPPED
from quantizers.kernels.matmul import chunks

# Some engines return logits for every id of a chunk, and those could fill the memory.
CHUNK_TOKENS = 128
# The sequence exceeds the sliding window by this fraction, so that a wrong window shows clearly.
OVERSHOOT = 0.5


def long_chunks(source: Source, declared_context: int) -> list[list[int]]:
    """Return the sequence as chat would feed it: a prompt in chunks, and then id by id.

    It is empty if the model behaves the same throughout the context that the file declares.
    """
    decoder, tokenizer = source.decoder, source.tokenizer
    switch = decoder.global_rope.short_context
    lengths = [
        end + int(overshoot * end) + LONG_STEPS
        for end, overshoot in {decoder.window: OVERSHOOT, switch: 0.0}.items()
        if end and end < declared_context
    ]
    if not lengths:
        return []
    length = min(max(lengths), declared_context, decoder.context)
    text = tokenizer.encode("".join(read_text(SHIPPED / f"{kind}.txt") for kind in KINDS))
    ids = [*tokenizer.prefix, *islice(cycle(text), length)][:length]
    # longrope's switch invalidates the KV cache, so the prompt passes it in a single chunk.
    switches = 0 < switch < length
    prompt = length - min(LONG_STEPS, length - 1 - (switch if switches else 0))
    parts = chunks(prompt, 1, prompt if switches else CHUNK_TOKENS)
    return [*(ids[part] for part in parts), *([token] for token in ids[prompt:])]
