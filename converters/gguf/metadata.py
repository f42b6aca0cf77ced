"""Add the `general.*` keys, which llama.cpp's converter derives from the model card."""

from math import prod

import gguf

from converters.checkpoint.source import Source
from converters.gguf.vocabulary import model_name
from quantizers.model.layers import MoE

HUB = "https://huggingface.co"


def add_metadata(writer: gguf.GGUFWriter, source: Source) -> None:
    """Give the gguf package checked values, since by itself it would copy local paths."""
    card, decoder = source.card, source.decoder
    lists = {"base_model": card.base_models, "datasets": card.datasets, "language": card.languages}
    keys = {key: list(values) for key, values in lists.items() if values}
    keys["tags"] = [*card.tags, "text-generation"]
    owner = card.repository and card.repository.partition("/")[0]
    metadata = gguf.Metadata.apply_metadata_heuristic(
        gguf.Metadata(name=model_name(source.name, source.tokenizer)),
        model_card={**keys, **card.licence},
        hf_params={"_name_or_path": f"{owner}/{source.name}" if owner else source.name},
        total_params=decoder.parameters,
    )
    metadata.source_repo_url = card.repository and f"{HUB}/{card.repository}"
    stacks = (shape for name, shape in decoder.shapes().items() if decoder.experts_in(name))
    in_experts = sum(map(prod, stacks))
    count = max((layer.num_experts for layer in decoder.layers(MoE)), default=0)
    metadata.size_label = metadata.size_label or gguf.size_label(
        decoder.parameters, decoder.parameters - in_experts, in_experts // max(count, 1), count
    )
    writer.add_type(gguf.GGUFType.MODEL)
    metadata.set_gguf_meta_model(writer)
