"""SmolLM3 is Llama with no RoPE in every fourth block."""

from converters.config import Config
from converters.families import llama
from converters.families.family import Family, size_defaults
from quantizers.model.decoder import Decoder, with_layers
from quantizers.model.layers import Attention
from quantizers.model.rope import NO_ROPE


def describe(config: Config) -> Decoder:
    config.require(use_sliding_window=False)
    decoder = llama.describe(config.with_defaults(rope_theta=2e6, tie_word_embeddings=True))
    period = config.count("no_rope_layer_interval", 4)
    default = [int((index + 1) % period != 0) for index in range(len(decoder.blocks))]
    has_rope = config.per_block("no_rope_layers", (0, 1), default)  # despite the name, 1 means RoPE
    return with_layers(decoder, Attention, [not each for each in has_rope], rope=NO_ROPE)


SMOLLM3 = Family(
    name="smollm3",
    model_type="smollm3",
    describe=describe,
    tensors=llama.TENSORS,
    hf_class="SmolLM3",
    defaults=size_defaults(128256, 2048, 11008, 36, 16, 32768, 1e-6, num_key_value_heads=4),
    own_keys=("no_rope_layers", "no_rope_layer_interval"),
    stop_tokens=("<|im_end|>", "<|end_of_text|>"),
)
