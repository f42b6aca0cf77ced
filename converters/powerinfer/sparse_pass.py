"""This module runs a written file in PyTorch. Unlike the engine, it sees which neurons fire."""

from pathlib import Path

import torch
from torch import Tensor

from converters.converter import Simulation
from converters.powerinfer.library import SETTING
from converters.powerinfer.reader import read_file
from quantizers.model.forward import block_weights, embed, load_block
from quantizers.model.params import rms_norm
from quantizers.sparse.feed_forward import PREDICTOR_ROLES, run_dense, run_sparse

NOTE = (
    "PowerInfer did not run. The figures are from Quantkiln's own sparse pass over the file, and "
    f"its tokenizer and speed are unchecked. {SETTING} names a build of the engine."
)


def sparse_pass(path: Path, sequences: Tensor) -> Simulation:
    file = read_file(path)
    if sequences.max() >= file.decoder.vocab:
        raise ValueError("the text has ids that it lacks: it was made from another model")
    decoder, state = file.decoder, embed(file.decoder, file.weight, sequences)
    metrics = []
    for index, (attention, mlp) in enumerate(decoder.blocks):
        params = load_block((attention, mlp), block_weights(file.weight, index), torch.float32)
        params |= {role: file.weight(f"{index}.{role}") for role in PREDICTOR_ROLES}
        run_dense(attention, params, state)
        metrics.append(run_sparse(mlp, params, state, file.threshold).metrics())
        del params
    about = {"name": "Quantkiln's sparse pass", "version": "in float32", "device": "cpu"}
    engine = about | {"settings": {"threshold": file.threshold}, "ran": False, "note": NOTE}
    states = rms_norm(state.residual, file.weight("final_norm"), decoder.epsilon)
    scores = {"sparsity": metrics}
    return Simulation(engine, states, file.weight("head"), scores, "sparse_pass_perplexity")
