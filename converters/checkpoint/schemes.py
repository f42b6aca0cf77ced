"""What config.json says of weights that are already quantized."""

from dataclasses import dataclass

from converters.config import LARGEST_COUNT, Config

FROM_FLOAT = "Start from the float checkpoint"
WHOLE = LARGEST_COUNT  # as a block's side: all rows, or all columns
FP8_METHODS = ("fp8", "fbgemm_fp8")
# These show in the tensors. Merging an adapter leaves their settings above float weights.
UNREAD_METHODS = ("aqlm", "awq", "bitsandbytes", "eetq", "gptq", "hqq", "quanto", "torchao")
_FORMATS = (
    *("dense", "mixed-precision", "naive-quantized", "float-quantized", "int-quantized"),
    *("pack-quantized", "nvfp4-pack-quantized"),
)


@dataclass(frozen=True, order=True)
class Scheme:
    integer: bool
    bits: int
    block: tuple[int, int]  # the rows and columns that share a scale
    asymmetric: bool = False
    reordered: bool = False  # each column says which group it is in

    @property
    def name(self) -> str:
        if self.integer:
            return f"int{self.bits}"
        return "FP8" if self.bits == 8 else "NVFP4"


def _settings(config: Config) -> Config | None:
    return config.section("quantization_config") or config.section("compression_config")


def quant_method(config: Config) -> str:
    """Empty where none is named."""
    if not (settings := _settings(config)):
        return ""
    early = settings.has("load_in_8bit") or settings.has("load_in_4bit")
    return settings.text("quant_method", "bitsandbytes" * early)


def read_schemes(config: Config) -> list[Scheme]:
    """Those that we decode. Which of them a matrix has, if any, shows in its tensors."""
    settings, method = _settings(config), quant_method(config)
    if not settings or not method or method in UNREAD_METHODS:
        return []
    if method in FP8_METHODS:
        return _fp8_schemes(settings, "weight_block_size")
    if method == "auto-round" and _is_plain_fp8(settings):
        by_block = isinstance(settings.values.get("group_size"), list)
        return _fp8_schemes(settings, "group_size" if by_block else "weight_block_size")
    if method != "compressed-tensors":
        cause = f"the model is already quantized by {method!r:.40}"
        raise config.refuse(f"{cause}, which may change what it computes", FROM_FLOAT)

    transforms, sparsity = map(settings.section, ("transform_config", "sparsity_config"))
    if transforms and transforms.section("config_groups"):
        cause = "its transform_config rotates weights and activations, which is not supported"
        raise config.refuse(cause, FROM_FLOAT)
    if sparsity and (layout := sparsity.text("format", "dense")) != "dense":
        raise config.refuse(f"sparse compression ({layout!r:.40}) is not supported", FROM_FLOAT)
    listed = settings.section("config_groups") or Config(config.origin, {})
    groups = list(filter(None, map(listed.section, listed.values)))
    for each in (settings, *groups):
        if (layout := each.text("format", "dense")) not in _FORMATS:
            raise config.refuse(f"the format {layout!r:.40} is not supported", FROM_FLOAT)
    return [_scheme(weights) for group in groups if (weights := group.section("weights"))]


def _fp8_schemes(settings: Config, block_key: str) -> list[Scheme]:
    # AutoRound records these under its own name for the method, and also under fp8.
    for key in filter(settings.values.get, ("rotation_config", "spinquant_config")):
        cause = f"its {key} rotates weights and activations, which is not supported"
        raise settings.refuse(cause, FROM_FLOAT)
    if settings.has(block_key):
        return [Scheme(False, 8, _block(settings, block_key))]
    return [Scheme(False, 8, (WHOLE, WHOLE)), Scheme(False, 8, (1, WHOLE))]


def _is_plain_fp8(settings: Config) -> bool:
    """AutoRound's other types, such as int and mx_fp, have tensors of their own."""
    return settings.values.get("bits") == 8 and settings.text("data_type", "int").startswith("fp")


def _scheme(weights: Config) -> Scheme:
    kind, bits = weights.text("type", "int"), weights.count("num_bits", 8, most=8)
    if kind != "int" and (kind, bits) not in (("float", 4), ("float", 8)):
        raise weights.refuse(f"{bits}-bit weights of type {kind!r:.40} cannot be read", FROM_FLOAT)
    match weights.text("strategy", "group" if weights.has("group_size") else "tensor"):
        case "tensor":
            block = WHOLE, WHOLE
        case "channel":
            block = 1, WHOLE
        case "group" | "tensor_group":
            block = 1, weights.count("group_size")
        case "block":
            block = _block(weights, "block_structure")
        case other:
            raise weights.refuse(f"the strategy {other!r:.40} is not supported", FROM_FLOAT)
    reordered = weights.values.get("actorder") in (True, "group", "dynamic")
    return Scheme(kind == "int", bits, block, not weights.flag("symmetric", True), reordered)


def _block(settings: Config, key: str) -> tuple[int, int]:
    sides = settings.numbers(key, 2)
    rows, columns = (Config(settings.origin, {key: side}).count(key) for side in sides)
    return rows, columns
