"""This module defines the recipe keys that all targets have. Each format's subclass adds more."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from converters.sizes import Size, parse_size
from quantizers.methods import DEFAULT_METHOD, METHODS, QUICKEST_METHOD

Limit = Annotated[float, Field(gt=0, allow_inf_nan=False)]
LongContext = Annotated[
    bool, Field(description="Declare all of a longrope model's context, past its factors' switch.")
]
# The values of these keys may be in any case, since people write GGUF and AWQ.
CASELESS_KEYS = ("format", "method", "effort", "provider", "device")
DEFAULT_GROUP = 32


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Target(Section):
    types: ClassVar[tuple[str, ...]]
    aliases: ClassVar[Mapping[str, str]] = {}
    size_presets: ClassVar[tuple[str, ...]] = ()  # the types whose names `size` takes too
    own_methods: ClassVar[tuple[str, ...]] = ()  # methods that the format's exporter runs itself
    companion_key: ClassVar[str | None] = None  # the key that names extra input files, if any

    format: str
    type: str | None = None
    size: Size | None = Field(
        default=None, description="The best mix of types that fits: 92MB, 4.5GB, 4GiB or 4.5bpw."
    )
    max_kld: Limit | None = Field(default=None, description="The smallest mix within this KLD.")
    tensors: dict[str, str] | None = Field(
        default=None, description="Types for some matrices, such as {head: Q8_0, '0.*': Q6_K}."
    )
    method: str = DEFAULT_METHOD
    effort: Literal["fast", "default", "best"] = Field(
        default="default",
        description="fast quantizes each layer by itself. best also distills the source.",
    )
    smoothing: bool | None = Field(
        default=None,
        description="Rescale channels before quantizing. By default only the types that gain most.",
    )
    kld_limit: Limit | None = Field(default=None, description="Overrides validation.max_kld.")

    @classmethod
    def type_names(cls) -> dict[str, str]:
        """Map each accepted name of a type to the type. f16 and fp16 are both accepted."""
        names = {**{name: name for name in cls.types}, **cls.aliases}
        return {re.sub("^fp?", f, name): to for name, to in names.items() for f in ("f", "fp")}

    @classmethod
    def _type_named(cls, name: str) -> str | None:
        return {alias.lower(): to for alias, to in cls.type_names().items()}.get(name.lower())

    @field_validator("type")
    @classmethod
    def _known_type(cls, name: str | None) -> str | None:
        if name is not None and not cls._type_named(name):
            raise ValueError(
                f"{name!r:.60} is not a type of this format; choose from {', '.join(cls.types)}"
            )
        return name and cls._type_named(name)

    @field_validator("size", mode="before")
    @classmethod
    def _known_size(cls, value: Any) -> Size | None:
        if not (isinstance(value, str) and value.strip()[:1].isalpha()):
            return parse_size(value)
        if (name := cls._type_named(value.strip())) in cls.size_presets:
            return name
        if name:
            advice = f"type: {name}, or a number and its unit"
        elif cls.size_presets:
            advice = f"a number and its unit, or one of {', '.join(cls.size_presets)}"
        else:
            advice = "a number and its unit, as in 4.5GB, since this format has no presets"
        raise ValueError(f"{value!r:.60} is not a size; write {advice}")

    @field_validator("method")
    @classmethod
    def _known_method(cls, name: str) -> str:
        if name not in (known := (*METHODS, *cls.own_methods)):
            raise ValueError(f"{name!r:.60} is not a method here; choose from {', '.join(known)}")
        return name

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        given = [key for key in ("type", "size", "max_kld") if getattr(self, key) is not None]
        if len(given) != 1:
            conflict = f", not {' and '.join(given)}" if given else ""
            raise ValueError(f"give one of type, size and max_kld{conflict}")
        if self.distilled and self.method in (QUICKEST_METHOD, *self.own_methods):
            raise ValueError(f"effort: best does not go with method: {self.method}; remove one")
        if self.smoothing and (self.method == QUICKEST_METHOD or not self.quantized):
            raise ValueError("smoothing: true needs a quantized target, by gptq or awq")
        if self.tensors and (self.method in self.own_methods or not self.quantized):
            raise ValueError("tensors needs a quantized target, by one of our own methods")
        return self

    @property
    def size_preset(self) -> str | None:
        """Return the preset that `size` names, if it names one."""
        return str(self.size) if self.size in self.size_presets else None

    @property
    def named_type(self) -> str | None:
        """Return the type that the target names, as its `type` or as its `size`."""
        return self.type or self.size_preset

    @property
    def distilled(self) -> bool:
        return self.effort == "best" and self.quantized

    @property
    def quantized(self) -> bool:
        return not re.fullmatch(r"(f|fp|bf)\d+", self.type or "")

    @property
    def extras(self) -> tuple[str, ...]:
        """Return the pip extras that this target needs, beyond its format's."""
        return ()

    def exporter_reads_text(self, text_given: bool) -> bool:
        """Return whether the format itself reads the calibration text, whatever the method does."""
        return False
