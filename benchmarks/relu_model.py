"""This module trains a small ReLU Llama until few of its neurons fire."""

import json
import math
from pathlib import Path

import sentencepiece
import torch
from torch.nn.functional import cross_entropy, linear

from converters.checkpoint.source import describe
from converters.config import read_config
from fixtures.layouts import sentencepiece_model, write_weights
from quantizers.kernels.matmul import fast_dtype
from quantizers.model.forward import block_weights, load_block
from quantizers.model.params import rms_norm
from quantizers.model.state import BlockState

VOCABULARY = 1024
CONFIG = {
    "model_type": "llama",
    "hidden_act": "relu",
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 1024,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
    "rms_norm_eps": 1e-5,
}
STEPS, BATCH, RATE = 800, 16, 2e-3
# This weighs a penalty on the gates' mean, as in ProSparse (Song et al., arXiv 2402.13516).
PENALTY = 3.0


def train(folder: Path, text: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG), "utf-8")
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokens), "utf-8")
    model_proto = sentencepiece_model(text.splitlines(), VOCABULARY)
    (folder / "tokenizer.model").write_bytes(model_proto)
    tokenizer = sentencepiece.SentencePieceProcessor(model_proto=model_proto)
    _, decoder = describe(read_config(folder))
    sequences = torch.tensor(tokenizer.encode(text)).unfold(0, decoder.context + 1, 1)

    torch.manual_seed(0)
    weights = {
        name: (0.02 * torch.randn(shape) if len(shape) == 2 else torch.ones(shape)).requires_grad_()
        for name, shape in decoder.shapes().items()
    }
    optimizer = torch.optim.AdamW(weights.values(), betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    dtype = fast_dtype(torch.device("cpu"))
    for step in range(STEPS):
        ids = sequences[torch.randint(len(sequences), (BATCH,))]
        ids[:, 0] = tokenizer.bos_id()
        stream, firing = weights["embedding"][ids[:, :-1]], torch.zeros(())
        for index, (attention, mlp) in enumerate(decoder.blocks):
            block = load_block((attention, mlp), block_weights(weights.__getitem__, index), dtype)
            stream = attention.forward(block, BlockState(stream)).state.residual
            x = mlp.normalize(block, stream)
            gates = linear(x, block["gate"]).relu()
            stream = stream + linear(gates * linear(x, block["up"]), block["down"])
            firing += gates.mean() / len(decoder.blocks)
        states = rms_norm(stream, weights["final_norm"].to(dtype), decoder.epsilon)
        logits = linear(states, weights["head"].to(dtype)).float()
        loss = cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())
        (loss + PENALTY * step / STEPS * firing).backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        rate = RATE * min((step + 1) / 40, (1 + math.cos(math.pi * step / STEPS)) / 2)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
    write_weights(folder, lambda name: weights[name].detach().half(), pickled=False)
