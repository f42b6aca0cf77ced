"""List the source's linear modules, whose names a LoRA adapter refers to."""

from collections.abc import Mapping

from converters.checkpoint.source import Source
from quantizers.model.names import role_of

# This maps the matrices of a module to its name. A fused module, such as qkv_proj, has several.
Modules = Mapping[tuple[str, ...], str]


def linear_modules(source: Source) -> Modules:
    """Return the modules of the blocks and the head. Experts are left out."""
    decoder = source.decoder
    # A Gated DeltaNet's alpha and beta are never quantized, but an adapter may change them.
    matrices = {
        *decoder.matrices(),
        *(n for n in decoder.shapes() if role_of(n) in ("alpha", "beta")),
    }
    modules: dict[tuple[str, ...], str] = {}
    for pattern, roles in source.family.tensors.items():
        module = pattern.removesuffix(".weight")
        if roles == ("head",):
            modules[roles] = module
        for index in range(len(decoder.blocks)):
            names = tuple(f"{index}.{role}" for role in roles)
            if names[0] in matrices and not decoder.experts_in(names[0]):
                modules[names] = module.format(index)
    return modules


def fused_with(modules: Modules) -> dict[str, tuple[str, ...]]:
    """Map each matrix of a module to all the matrices of that module."""
    return {name: names for names in modules for name in names}
