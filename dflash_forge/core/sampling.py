"""How replies are drawn. Importing this needs no torch."""

from __future__ import annotations

import math
from dataclasses import dataclass

from dflash_forge.core.options import cannot_use


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token
    seed: int | None = 0  # None leaves it to the server
    min_p: float = 0.0

    @property
    def filters(self) -> dict[str, float]:
        """For a request. Each is stated, because every engine has defaults of its own."""
        if not (self.temperature or self.top_k > 0 or self.min_p or self.top_p < 1):
            return {"temperature": self.temperature}
        return {
            "temperature": self.temperature,
            "top_p": self.top_p,
            "top_k": self.top_k if self.top_k > 0 else -1,
            "min_p": self.min_p,
        }

    @classmethod
    def parse(cls, temperature: float, top_p: float, top_k: int, seed: int) -> Sampling:
        for option, value, holds, wanted in (
            ("--temperature", temperature, 0 <= temperature < math.inf, "0 (greedy) or more"),
            ("--top-p", top_p, 0 < top_p <= 1, "more than 0, up to 1"),
            ("--top-k", top_k, top_k >= 0, "0 (off) or more"),
            ("--seed", seed, 0 <= seed < 2**63, "0 or more, below 2**63"),
        ):
            if not holds:
                raise cannot_use(f"{option} {value}", f"Give {wanted}.")
        return cls(float(temperature), float(top_p), int(top_k), int(seed))


GREEDY = Sampling()
