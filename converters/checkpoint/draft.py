"""Read Qwen3.5's draft head, which transformers calls `mtp`, for multi-token prediction.

It is one more block with full attention. Its input is a projection of the next token's embedding
and the model's final state, and it shares the model's head. A fault here does not stop a build.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from converters.checkpoint.layout import (
    check_floats,
    check_shapes,
    hf_layout,
    hf_tensors,
    locate_parts,
)
from converters.checkpoint.quantization_config import Scheme
from converters.checkpoint.shards import DRAFT_MODULES, Folder, shard_names, stored_tensors
from converters.checkpoint.weights import SavedWeights
from converters.config import Config
from converters.errors import InputError
from converters.families.family import Family
from quantizers.model.decoder import Decoder
from quantizers.model.names import Shapes

# These are its tensors beside the block's, by their saved names.
OWN_TENSORS = {
    "fc.weight": "0.eh_proj",
    "pre_fc_norm_embedding.weight": "0.enorm",
    "pre_fc_norm_hidden.weight": "0.hnorm",
    "norm.weight": "0.shared_head_norm",
}
BLOCKS = "mtp_num_hidden_layers"


@dataclass(frozen=True)
class Draft:
    saved: SavedWeights  # its decoder has the one block, and its tensors include OWN_TENSORS
    problem: str = ""  # why it cannot be converted

    def shapes(self) -> Shapes:
        decoder = self.saved.decoder
        own: Shapes = dict.fromkeys(OWN_TENSORS.values(), (decoder.hidden,))
        own["0.eh_proj"] = (decoder.hidden, 2 * decoder.hidden)
        return {name: shape for name, shape in decoder.shapes().items() if "." in name} | own


def describe_draft(config: Config, family: Family, decoder: Decoder) -> Draft | None:
    if not (family.has_draft and config.values.get(BLOCKS)):
        return None
    block = next(block for block in decoder.blocks if decoder.global_attention in block)
    draft = Draft(SavedWeights(replace(decoder, blocks=(block,))))
    if config.values[BLOCKS] != 1 or config.values.get("mtp_use_dedicated_embeddings"):
        return replace(draft, problem="Only one block that shares the embedding is supported.")
    return draft


def with_draft_weights(
    draft: Draft, base: Folder, family: Family, schemes: Sequence[Scheme]
) -> Draft:
    """Map and check the weights. Pickled ones that are still on the Hub are left."""
    try:
        if draft.problem or (stored := stored_tensors(base, DRAFT_MODULES)) is None:
            return draft
        files = tuple(base.path / name for name in shard_names(base.entry(), DRAFT_MODULES))
        saved = _weights(draft, stored, family, schemes, base.path)
    except InputError as error:
        return replace(draft, problem=str(error))
    return replace(draft, saved=replace(saved, files=files))


def _weights(
    draft: Draft, stored: dict[str, Tensor], family: Family, schemes: Sequence[Scheme], origin: Path
) -> SavedWeights:
    decoder, shapes = draft.saved.decoder, draft.shapes()
    named = {
        re.split(DRAFT_MODULES, n)[-1]: t for n, t in stored.items() if DRAFT_MODULES.search(n)
    }
    if not named:
        raise InputError(f"{origin} has no weights for it, as after saving with transformers.")
    own = {OWN_TENSORS[name]: named.pop(name) for name in OWN_TENSORS if name in named}
    check_floats(own, origin)
    for saved_name, name in OWN_TENSORS.items():
        if name not in own or own[name].shape != shapes[name]:
            raise InputError(f"{origin}: mtp.{saved_name} is missing, or has another shape.")
    layout = {name: held for name, held in hf_layout(family, decoder).items() if "." in held[0]}
    tensors = hf_tensors(named, family, decoder, schemes, origin)
    check_shapes(tensors, layout, decoder, origin)
    parts = locate_parts(layout, decoder).items()
    return SavedWeights(decoder, {key: tensors[name][rows] for key, (name, rows) in parts} | own)
