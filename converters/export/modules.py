"""The source's linear modules, which are what an adapter names."""

from collections.abc import Mapping

from converters.checkpoint.source import Source

# Each module's name, by the matrices that it holds. A fused one, such as qkv_proj, has several.
Modules = Mapping[tuple[str, ...], str]


def linear_modules(source: Source) -> Modules:
    """Return the modules of the blocks and the head. Experts are left out."""
    decoder, matrices = source.decoder, source.decoder.matrices()
    modules: dict[tuple[str, ...], str] = {}
    for pattern, parts in source.family.tensors.items():
        module = pattern.removesuffix(".weight")
        if parts == ("head",):
            modules[parts] = module
        for index in range(len(decoder.blocks)):
            names = tuple(f"{index}.{part}" for part in parts)
            if names[0] in matrices and not decoder.experts_in(names[0]):
                modules[names] = module.format(index)
    return modules


def fused_with(modules: Modules) -> dict[str, tuple[str, ...]]:
    """Map each matrix of a module to all the matrices of that module."""
    return {name: names for names in modules for name in names}
