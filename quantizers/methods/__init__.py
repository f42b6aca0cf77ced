"""A quantization method is imported on first use, so that reading a recipe needs no torch."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from quantizers.methods.method import Method

METHODS = {
    "gptq": "quantizers.methods.gptq:GPTQ",
    "awq": "quantizers.methods.awq:AWQ",
    "rtn": "quantizers.methods.rtn:RTN",
}
DEFAULT_METHOD, QUICKEST_METHOD = "gptq", "rtn"


def method_named(name: str) -> "Method | None":
    """Return None for a method that a format's own exporter carries out, such as NNCF."""
    return resolve_name(METHODS[name]) if name in METHODS else None
