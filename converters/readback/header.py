"""The values that an artifact states, each beside what the source says of it."""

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
from quantizers.model.layers.attention import Attention
from quantizers.model.rope import Rope

# Exporters store some constants as float16.
RELATIVE, ABSOLUTE = 2e-3, 6e-8

Allowed = Mapping[str, tuple[Any, ...]]  # no values: any will do


@dataclass(frozen=True)
class Claim:
    name: str
    found: Any
    allowed: tuple[Any, ...]  # the source's own value first

    @property
    def holds(self) -> bool:
        return any(_same(self.found, value) for value in self.allowed)


def _same(found: Any, value: Any) -> bool:
    if not isinstance(value, float | np.ndarray) or found is None or isinstance(found, str):
        return bool(found == value)
    return np.shape(found) == np.shape(value) and np.allclose(found, value, RELATIVE, ABSOLUTE)


def stated_claims(origin: str, values: Mapping[str, Any], allowed: Allowed) -> Iterator[Claim]:
    """For keys that a file may leave out. Only ids come as lists, and each must hold."""
    for key, right in allowed.items():
        if right and (found := values.get(key)) is not None:
            for each in found if isinstance(found, list) else [found]:
                yield Claim(f"{origin}{key}", each, right)


def allowed_contexts(source: Source) -> tuple[int, ...]:
    """A file may stop where its engine would go wrong, or leave out what YaRN adds."""
    decoder = source.decoder
    stated = source.config.count("max_position_embeddings", decoder.context)
    limits = (decoder.context, decoder.window, decoder.global_rope.short_context, stated)
    return tuple(filter(None, limits))


def reach_claim(name: str, window: int | None, context: int, source_window: int | None) -> Claim:
    """`window` is the one that the engine applies, within the `context` that the file declares."""
    found, right = (min(each or context, context) for each in (window, source_window))
    return Claim(f"{name}: the tokens that attention reaches", found, (right,))


def rotation_claims(
    origin: str, rope: Rope, context: int, second_position: Callable[[int], list[NDArray[Any]]]
) -> Iterator[Claim]:
    """`second_position` gives the cosines and sines at position 1 of a sequence of some length.

    Their angles are the frequencies.
    """
    switches = rope.long_divisors and context > rope.short_context
    for length in (2, rope.short_context, rope.short_context + 1) if switches else (2,):
        cos, sin = (np.asarray(wave, np.float64) for wave in second_position(length))
        which = f" at {length} tokens" * (length > 2)
        frequencies = rope.frequencies(length).numpy()
        yield Claim(f"{origin}RoPE's frequencies{which}", np.arctan2(sin, cos), (frequencies,))
        yield Claim(
            f"{origin}RoPE's amplitude{which}", np.hypot(cos, sin).mean(), (rope.amplitude,)
        )


def allowed_ids(source: Source) -> Allowed:
    """Under transformers' keys. Exporters fill in a role that the source leaves open."""
    tokenizer = source.tokenizer
    stated = source.config.values.get("pad_token_id")
    fillers = (tokenizer.padding, *tokenizer.stops, tokenizer.unknown, stated)
    return {
        "bos_token_id": () if tokenizer.bos is None else (tokenizer.bos,),
        "eos_token_id": tokenizer.stops,
        "unk_token_id": () if tokenizer.unknown is None else (tokenizer.unknown,),
        "pad_token_id": tuple(index for index in fillers if index is not None),
    }


def allowed_sampling(source: Source) -> Allowed:
    """Exporters have other ways than 0 to say that a setting is not in use."""
    return {key: (value,) for key, value in source.sampling.items() if value}


def config_claims(folder: Path, source: Source) -> Iterator[Claim]:
    """Of config.json and generation_config.json, by which libraries run a graph."""
    config, family, origin = read_json(folder / "config.json"), source.family, "config.json: "
    values = network_keys(source) | rope_switch(source)
    allowed: dict[str, tuple[Any, ...]] = {
        key: (value,)
        for key, value in values.items()
        if key != "sliding_window" and isinstance(value, int | float | str)
    }
    allowed |= {"max_position_embeddings": allowed_contexts(source), **allowed_ids(source)}
    allowed["model_type"] = family.plain_type or family.model_type, family.model_type
    yield from stated_claims(origin, config, allowed)
    known = config.get("model_type") in allowed["model_type"]
    if known and config.keys() & {"rope_parameters", "rope_theta"}:
        whole = Config("config.json", config).with_defaults(**network_keys(source))
        yield from _position_claims(whole, source.decoder)
    elif "sliding_window" in config:
        context = config.get("max_position_embeddings") or source.decoder.context
        yield reach_claim(
            f"{origin}sliding_window", config["sliding_window"], context, source.decoder.window
        )
    generation = read_json(folder / "generation_config.json")
    allowed = {**allowed_ids(source), **allowed_sampling(source)}
    yield from stated_claims("generation_config.json: ", generation, allowed)


def _position_claims(config: Config, decoder: Decoder) -> Iterator[Claim]:
    """Of each kind of block, as the file's own class would read the config."""
    stated, origin = family_of(config, None).describe(config), f"{config.origin}: "
    share = {
        "partial_rotary_factor": (
            decoder.global_rope.size / decoder.common(Attention, "head_size"),
        )
    }
    yield from stated_claims(origin, (config.section("rope_parameters") or config).values, share)
    for found, layer in dict.fromkeys(
        zip(stated.layers(Attention), decoder.layers(Attention), strict=False)
    ):
        yield reach_claim(f"{origin}sliding_window", found.window, stated.context, layer.window)
        yield Claim(f"{origin}the channels that rotate", found.rope.size, (layer.rope.size,))
        if found.rope.size == layer.rope.size > 0:
            second_position = partial(_second_position, found.rope)
            yield from rotation_claims(origin, layer.rope, stated.context, second_position)


def _second_position(rope: Rope, length: int) -> list[NDArray[Any]]:
    return [wave[1].numpy() for wave in rope.rotation(length)]
