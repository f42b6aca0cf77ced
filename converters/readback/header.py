"""Pair each setting that an artifact states with the values that the source allows for it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from converters.checkpoint.source import Source
from converters.config import Config
from converters.export.model_config import network_keys
from converters.export.tokenizer_files import rope_switch
from converters.families import family_of
from converters.files import read_json
from quantizers.model.decoder import Decoder
from quantizers.model.layers import Attention
from quantizers.model.rope import Rope

# Exporters store some constants as float16.
RTOL, ATOL = 2e-3, 6e-8

Allowed = Mapping[str, tuple[Any, ...]]  # by key, the source's value first; () allows any


@dataclass(frozen=True)
class HeaderField:
    """This is one setting of an artifact, from its header, its JSON files or its graph."""

    name: str
    actual: Any
    expected: Any  # the source's value
    alternatives: tuple[Any, ...] = ()  # other values that are also right

    @property
    def holds(self) -> bool:
        return any(_same(self.actual, value) for value in (self.expected, *self.alternatives))


Fields = Iterator[HeaderField]


def _same(actual: Any, value: Any) -> bool:
    if not isinstance(value, float | np.ndarray) or isinstance(actual, str | None):
        return bool(actual == value)
    return np.shape(actual) == np.shape(value) and np.allclose(actual, value, RTOL, ATOL)


def optional_fields(origin: str, values: Mapping[str, Any], allowed: Allowed) -> Fields:
    """Yield a field for each key that the file has, or for each id in a list of ids."""
    for key, choices in allowed.items():
        if choices and (actual := values.get(key)) is not None:
            for each in actual if isinstance(actual, list) else [actual]:
                yield HeaderField(f"{origin}{key}", each, choices[0], choices[1:])


def allowed_contexts(source: Source) -> tuple[int, ...]:
    """Return the context lengths that a file may declare.

    It may stop where its engine would go wrong, or leave out what YaRN adds.
    """
    decoder = source.decoder
    stated = source.config.count("max_position_embeddings", decoder.context)
    limits = (decoder.context, decoder.window, decoder.global_rope.short_context, stated)
    return tuple(filter(None, limits))


def window_field(name: str, window: int | None, context: int, source: int | None) -> HeaderField:
    """Compare the engine's sliding `window` with the `source`'s, within the declared `context`."""
    actual, expected = (min(each or context, context) for each in (window, source))
    return HeaderField(f"{name}: the attention span", actual, expected)


def temperature_field(has_log: bool, decoder: Decoder) -> HeaderField:
    """No text is long enough to show this feature. A graph takes a logarithm for nothing else."""
    expected = any(layer.temperature for layer in decoder.layers(Attention))
    return HeaderField("whether queries are scaled by position", has_log, expected)


def rope_fields(
    origin: str, rope: Rope, context: int, cos_sin: Callable[[int], list[NDArray[Any]]]
) -> Fields:
    """Yield the frequencies and the amplitude of a file's RoPE, on each side of longrope's switch.

    `cos_sin(length)` returns the cosines and sines at position 1 of a sequence of that length.
    Their angles are the frequencies.
    """
    switches = rope.long_divisors and context > rope.short_context
    for length in (2, rope.short_context, rope.short_context + 1) if switches else (2,):
        cos, sin = (np.asarray(table, np.float64) for table in cos_sin(length))
        where = f" at {length} tokens" if length > 2 else ""
        frequencies = rope.frequencies(length).numpy()
        yield HeaderField(f"{origin}RoPE's frequencies{where}", np.arctan2(sin, cos), frequencies)
        amplitude = np.hypot(cos, sin).mean()
        yield HeaderField(f"{origin}RoPE's amplitude{where}", amplitude, rope.amplitude)


def allowed_ids(source: Source) -> Allowed:
    """Return the special ids by transformers' keys. Exporters fill in any that the source lacks."""
    tokenizer = source.tokenizer
    stated = source.config.values.get("pad_token_id")
    padding_ids = (tokenizer.pad, *tokenizer.stops, tokenizer.unk, stated)
    return {
        "bos_token_id": () if tokenizer.bos is None else (tokenizer.bos,),
        "eos_token_id": tokenizer.stops,
        "unk_token_id": () if tokenizer.unk is None else (tokenizer.unk,),
        "pad_token_id": tuple(index for index in padding_ids if index is not None),
    }


def allowed_sampling(source: Source) -> Allowed:
    """Return the sampling settings in use. Exporters mark an unused one in other ways than 0."""
    return {key: (value,) for key, value in source.sampling.items() if value}


def config_fields(folder: Path, source: Source) -> Fields:
    """Yield the fields of config.json and generation_config.json, which libraries go by."""
    config, family, origin = read_json(folder / "config.json"), source.family, "config.json: "
    values = network_keys(source) | rope_switch(source)
    allowed: dict[str, tuple[Any, ...]] = {
        key: (value,)
        for key, value in values.items()
        if key != "sliding_window" and isinstance(value, int | float | str)
    }
    allowed |= {"max_position_embeddings": allowed_contexts(source), **allowed_ids(source)}
    allowed["model_type"] = family.plain_type or family.model_type, family.model_type
    yield from optional_fields(origin, config, allowed)
    known = config.get("model_type") in allowed["model_type"]
    if known and config.keys() & {"rope_parameters", "rope_theta"}:
        completed = Config("config.json", config).with_defaults(**network_keys(source))
        yield from _position_fields(completed, source.decoder)
    elif "sliding_window" in config:
        context = config.get("max_position_embeddings") or source.decoder.context
        window = config["sliding_window"]
        yield window_field(f"{origin}sliding_window", window, context, source.decoder.window)
    generation = read_json(folder / "generation_config.json")
    allowed = {**allowed_ids(source), **allowed_sampling(source)}
    yield from optional_fields("generation_config.json: ", generation, allowed)


def _position_fields(config: Config, decoder: Decoder) -> Fields:
    """Yield the sliding window and RoPE of each kind of block, as transformers reads them."""
    stated, origin = family_of(config, None).describe(config), f"{config.origin}: "
    fraction = decoder.global_rope.size / decoder.global_attention.head_size
    values = (config.section("rope_parameters") or config).values
    yield from optional_fields(origin, values, {"partial_rotary_factor": (fraction,)})
    pairs = zip(stated.layers(Attention), decoder.layers(Attention), strict=False)
    for actual, layer in dict.fromkeys(pairs):
        yield window_field(f"{origin}sliding_window", actual.window, stated.context, layer.window)
        yield HeaderField(f"{origin}RoPE's size", actual.rope.size, layer.rope.size)
        if actual.rope.size == layer.rope.size > 0:
            cos_sin = partial(_cos_sin, actual.rope)
            yield from rope_fields(origin, layer.rope, stated.context, cos_sin)


def _cos_sin(rope: Rope, length: int) -> list[NDArray[Any]]:
    return [table[1].numpy() for table in rope.rotation(length)]
