"""The keys that every format's targets have. Each format adds its own."""

import re
from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from converters.sizes import Size, parse_size
from quantizers.methods import DEFAULT_METHOD, METHODS, QUICKEST_METHOD

Limit = Annotated[float, Field(gt=0, allow_inf_nan=False)]
LongContext = Annotated[
    bool, Field(description="Declare all of a longrope model's context, past its factors' switch.")
]
# People write GGUF and AWQ.
CASELESS_KEYS = ("format", "method", "effort", "provider", "device")
DEFAULT_GROUP = 32


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Target(Section):
    types: ClassVar[tuple[str, ...]]
    aliases: ClassVar[Mapping[str, str]] = {}
    own_methods: ClassVar[tuple[str, ...]] = ()  # that the format's exporter carries out
    companion_key: ClassVar[str | None] = None  # names further files, in a folder or on the Hub

    format: str
    type: str | None = None
    size: Annotated[Size | None, BeforeValidator(parse_size)] = Field(
        default=None, description="The best mix of types that fits: 92MB, 4.5GB, 4GiB or 4.5bpw."
    )
    max_kld: Limit | None = Field(
        default=None, description="The smallest mix of types with at most this KLD."
    )
    tensors: dict[str, str] | None = Field(
        default=None, description="Types for some matrices, such as {head: Q8_0, '0.*': Q6_K}."
    )
    method: str = DEFAULT_METHOD
    effort: Literal["default", "best"] = Field(
        default="default", description="best also tunes the rounded model against the source."
    )
    smoothing: bool | None = Field(
        default=None,
        description="Rescale channels before quantizing. By default only the types that gain most.",
    )
    kld_limit: Limit | None = Field(
        default=None, description="This target's own validation.max_kld."
    )

    @classmethod
    def spellings(cls) -> dict[str, str]:
        """Of the types, in which f16 and fp16 are one. Any case will do."""
        named = {**{name: name for name in cls.types}, **cls.aliases}
        return {re.sub("^fp?", f, name): kind for name, kind in named.items() for f in ("f", "fp")}

    @field_validator("type")
    @classmethod
    def _known_type(cls, name: str | None) -> str | None:
        known = {spelling.lower(): kind for spelling, kind in cls.spellings().items()}
        if name is not None and name.lower() not in known:
            raise ValueError(
                f"{name!r:.60} is not a type of this format; choose from {', '.join(cls.types)}"
            )
        return name and known[name.lower()]

    @field_validator("method")
    @classmethod
    def _known_method(cls, name: str) -> str:
        if name not in (known := (*METHODS, *cls.own_methods)):
            raise ValueError(f"{name!r:.60} is not a method here; choose from {', '.join(known)}")
        return name

    @model_validator(mode="after")
    def _one_goal(self) -> Self:
        given = [key for key in ("type", "size", "max_kld") if getattr(self, key) is not None]
        if len(given) != 1:
            found = f", not {' and '.join(given)}" if given else ""
            raise ValueError(f"give one of type, size and max_kld{found}")
        return self

    @model_validator(mode="after")
    def _can_be_tuned(self) -> Self:
        if self.tuned and self.method in (QUICKEST_METHOD, *self.own_methods):
            raise ValueError(f"effort: best does not go with method: {self.method}; remove one")
        return self

    @model_validator(mode="after")
    def _can_smooth(self) -> Self:
        if self.smoothing and (self.method == QUICKEST_METHOD or not self.quantized):
            raise ValueError("smoothing: true needs a quantized target, by gptq or awq")
        return self

    @model_validator(mode="after")
    def _can_pin(self) -> Self:
        if self.tensors and (self.method in self.own_methods or not self.quantized):
            raise ValueError("tensors needs a quantized target, by one of our own methods")
        return self

    @property
    def tuned(self) -> bool:
        return self.effort == "best" and self.quantized

    @property
    def quantized(self) -> bool:
        return not re.fullmatch(r"(f|fp|bf)\d+", self.type or "")

    @property
    def companion(self) -> str | None:
        return getattr(self, self.companion_key) if self.companion_key else None

    @property
    def extras(self) -> tuple[str, ...]:
        """Of the installation, beyond its format's."""
        return ()

    def exporter_reads_text(self, text_given: bool) -> bool:
        """Whether it takes the calibration text itself, whatever the method does."""
        return False
