"""Our own sparse pass over a written file. Unlike the engine, it sees which neurons fire."""

import torch
from torch import Tensor

from converters.powerinfer.reader import File
from quantizers.decoder import embed, load_block, rms_norm
from quantizers.sparse import PREDICTOR_PARTS, Tally, pass_attention, pass_feed_forward


def sparse_states(file: File, windows: Tensor) -> tuple[Tensor, list[Tally]]:
    """The head's inputs, and what each block's predictor did."""
    decoder, stream, tallies = file.decoder, embed(file.weight, windows), []
    for index in range(decoder.blocks):
        block = load_block(decoder, file.weight, index, torch.float32)
        block |= {part: file.weight(f"{index}.{part}") for part in PREDICTOR_PARTS}
        pass_attention(decoder, block, stream)
        tallies.append(pass_feed_forward(decoder, block, stream, file.threshold))
        del block
    return rms_norm(decoder, stream, file.weight("final_norm")), tallies
