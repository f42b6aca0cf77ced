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
# llama.cpp's usual order, but for the temperature: it has that last, and transformers before the
# cuts, which then keep other tokens.
ORDER = "penalties;dry;top_n_sigma;temperature;top_k;typ_p;top_p;min_p;xtc"


def add_sampling(writer: GGUFWriter, sampling: Sampling) -> None:
    if sampling.get("temperature"):
        writer.add_string("general.sampling.sequence", ORDER)
    for name, value in sampling.items():
        if name == "top_k":
            writer.add_int32(KEYS[name], int(value))
        else:
            writer.add_float32(KEYS[name], value)
