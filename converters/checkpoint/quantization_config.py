"""Read the `quantization_config` of a checkpoint whose weights are already quantized."""

from dataclasses import dataclass

from converters.config import MAX_COUNT, Config

FROM_FLOAT = "Start from the float checkpoint"
WHOLE = MAX_COUNT  # in `Scheme.block`, this means all rows or all columns
FP8_METHODS = ("fp8", "fbgemm_fp8")
# These methods cannot be dequantized. They are rejected by their tensors and not by the config,
# because merging an adapter saves float weights and leaves the old config in place.
UNSUPPORTED_METHODS = ("aqlm", "awq", "bitsandbytes", "eetq", "gptq", "hqq", "quanto", "torchao")
_FORMATS = (
    "dense", "mixed-precision", "naive-quantized", "float-quantized", "int-quantized",
    "pack-quantized", "nvfp4-pack-quantized",
)  # fmt: skip


@dataclass(frozen=True, order=True)
class Scheme:
    """This describes how a checkpoint's weight is quantized.

    Stored fingerprints hash this class's `repr`, so its name and fields must not change.
    """

    integer: bool
    bits: int
    block: tuple[int, int]  # the rows and columns that share a scale
    asymmetric: bool = False
    reordered: bool = False  # act-order: g_idx gives each column's group

    @property
    def name(self) -> str:
        if self.integer:
            return f"int{self.bits}"
        return "FP8" if self.bits == 8 else "MXFP4" if self == MXFP4 else "NVFP4"


MXFP4 = Scheme(False, 4, (1, 32))


def _quantization_config(config: Config) -> Config | None:
    return config.section("quantization_config") or config.section("compression_config")


def quant_method(config: Config) -> str:
    """Return the config's `quant_method`, or an empty string if it names none."""
    if not (settings := _quantization_config(config)):
        return ""
    is_legacy_bnb = settings.has("load_in_8bit") or settings.has("load_in_4bit")
    return settings.text("quant_method", "bitsandbytes" if is_legacy_bnb else "")


def read_schemes(config: Config) -> list[Scheme]:
    """Return the config's schemes that can be dequantized.

    A weight's own tensors show which of them it uses, if any.
    """
    settings, method = _quantization_config(config), quant_method(config)
    if not settings or not method or method in UNSUPPORTED_METHODS:
        return []
    if method == "mxfp4":
        return [MXFP4]
    if method in FP8_METHODS:
        return _fp8_schemes(settings, "weight_block_size")
    if method == "auto-round" and _is_plain_fp8(settings):
        has_blocks = isinstance(settings.values.get("group_size"), list)
        return _fp8_schemes(settings, "group_size" if has_blocks else "weight_block_size")
    if method != "compressed-tensors":
        cause = f"the model is already quantized by {method!r:.40}"
        raise config.error(f"{cause}, which may change what it computes", FROM_FLOAT)

    transforms, sparsity = map(settings.section, ("transform_config", "sparsity_config"))
    if transforms and transforms.section("config_groups"):
        cause = "its transform_config rotates weights and activations, which is not supported"
        raise config.error(cause, FROM_FLOAT)
    if sparsity and (storage := sparsity.text("format", "dense")) != "dense":
        raise config.error(f"sparse compression ({storage!r:.40}) is not supported", FROM_FLOAT)
    config_groups = settings.section("config_groups") or Config(config.origin, {})
    groups = list(filter(None, map(config_groups.section, config_groups.values)))
    for section in (settings, *groups):
        if (storage := section.text("format", "dense")) not in _FORMATS:
            raise config.error(f"the format {storage!r:.40} is not supported", FROM_FLOAT)
    return [_scheme(weights) for group in groups if (weights := group.section("weights"))]


def _fp8_schemes(settings: Config, block_key: str) -> list[Scheme]:
    # AutoRound writes these keys whether quant_method is auto-round or fp8.
    for key in filter(settings.values.get, ("rotation_config", "spinquant_config")):
        cause = f"its {key} rotates weights and activations, which is not supported"
        raise settings.error(cause, FROM_FLOAT)
    if settings.has(block_key):
        return [Scheme(False, 8, _block(settings, block_key))]
    return [Scheme(False, 8, (WHOLE, WHOLE)), Scheme(False, 8, (1, WHOLE))]


def _is_plain_fp8(settings: Config) -> bool:
    """Return whether AutoRound used FP8. Its other types, such as int and mx_fp, are not read."""
    return settings.values.get("bits") == 8 and settings.text("data_type", "int").startswith("fp")


def _scheme(weights: Config) -> Scheme:
    dtype, bits = weights.text("type", "int"), weights.count("num_bits", 8, maximum=8)
    if dtype != "int" and (dtype, bits) not in (("float", 4), ("float", 8)):
        raise weights.error(f"{bits}-bit weights of type {dtype!r:.40} cannot be read", FROM_FLOAT)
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
            raise weights.error(f"the strategy {other!r:.40} is not supported", FROM_FLOAT)
    reordered = weights.values.get("actorder") in (True, "group", "dynamic")
    return Scheme(dtype == "int", bits, block, not weights.flag("symmetric", True), reordered)


def _block(settings: Config, key: str) -> tuple[int, int]:
    sides = settings.numbers(key, 2)
    rows, columns = (Config(settings.origin, {key: side}).count(key) for side in sides)
    return rows, columns
