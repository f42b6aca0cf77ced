"""The source's sampling settings, under llama.cpp's keys."""

from gguf import GGUFWriter

from converters.checkpoint.sampling import Sampling

KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}


def add_sampling(writer: GGUFWriter, sampling: Sampling) -> None:
    for name, value in sampling.items():
        if name == "top_k":
            writer.add_int32(KEYS[name], int(value))
        else:
            writer.add_float32(KEYS[name], value)
