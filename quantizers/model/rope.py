"""Rotary position embeddings (RoPE) rotate pairs of channels by an angle for each position."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Rope:
    """Every kind of RoPE scaling comes down to one divisor for each frequency."""

    base: float
    size: int  # how many leading channels of a head rotate; 0 in a layer without positions
    interleaved: bool = False  # pairs are (2j, 2j+1), not (j, j + size/2)
    divisors: tuple[float, ...] | None = None
    long_divisors: tuple[float, ...] | None = None  # for sequences past `short_context`
    short_context: int = 0
    amplitude: float = 1.0
    yarn: tuple[float, int] | None = None  # the factor and original context behind the divisors

    @property
    def linear_factor(self) -> float | None:
        """Return the divisor if all frequencies have the same one."""
        if self.divisors and not self.long_divisors and len(set(self.divisors)) == 1:
            return self.divisors[0]
        return None

    def frequencies(self, length: int) -> Tensor:
        plain = self.base ** -(torch.arange(0, self.size, 2, dtype=torch.float64) / self.size)
        long = self.long_divisors and length > self.short_context
        divisors = self.long_divisors if long else self.divisors
        return (plain / torch.tensor(divisors or 1.0)).float()

    def rotation(self, length: int) -> tuple[Tensor, Tensor]:
        """Return the cosines and the sines, each [length, size/2]."""
        angles = torch.outer(torch.arange(length).float(), self.frequencies(length))
        return angles.cos() * self.amplitude, angles.sin() * self.amplitude

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if not self.size:
            return x
        cos, sin = cos.to(x), sin.to(x)
        rotary, rest = x[..., : self.size], x[..., self.size :]
        if self.interleaved:
            a, b = rotary[..., 0::2], rotary[..., 1::2]
            rotated = [torch.stack([a * cos - b * sin, b * cos + a * sin], dim=-1).flatten(-2)]
        else:
            a, b = rotary.chunk(2, dim=-1)
            rotated = [a * cos - b * sin, b * cos + a * sin]
        return torch.cat([*rotated, rest], dim=-1)


NO_ROPE = Rope(1.0, 0)
