"""What one graphics card can do, from its architecture alone."""

from __future__ import annotations

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Card:
    name: str
    arch: str  # sm_86, gfx1100, or zluda for an AMD card that poses as an NVIDIA one

    @classmethod
    def of(cls, device: torch.device) -> Card:
        facts = torch.cuda.get_device_properties(device)
        if torch.version.hip:
            return cls(facts.name, facts.gcnArchName.split(":")[0])
        if "ZLUDA" in facts.name.upper():
            return cls(facts.name, "zluda")
        return cls(facts.name, f"sm_{facts.major}{facts.minor}")

    @property
    def sm(self) -> int:
        """NVIDIA's compute capability times ten, and 0 on other cards."""
        return int(self.arch[3:]) if self.arch.startswith("sm_") else 0

    @property
    def tensor_memory(self) -> bool:
        """Data-centre Blackwell, whose sums live outside the registers until the epilogue fetches them."""
        return 100 <= self.sm < 120

    @property
    def cdna(self) -> bool:
        return self.arch.startswith(("gfx908", "gfx90a", "gfx94", "gfx95"))

    @property
    def matrix_cores(self) -> bool:
        """Whether Triton's `dot` reaches matrix instructions. It does not use those of sm_75."""
        return self.sm >= 80 or self.cdna or (self.arch.startswith("gfx1") and not self.arch.startswith("gfx10"))

    @property
    def needs_triton_mm(self) -> bool:
        """RDNA2, older AMD cards and ZLUDA, where torch has no int8 matmul."""
        return not self.sm and not self.matrix_cores

    @property
    def int4(self) -> bool:
        """Turing, Ampere and Ada. Later cards widen 4-bit integers to 8 bits first."""
        return 75 <= self.sm < 90

    @property
    def nvfp4(self) -> bool:
        """Blackwell multiplies e2m1 with an e4m3 scale for each 16. AMD's fp4 takes other scales."""
        return self.sm >= 100

    @property
    def fp8(self) -> torch.dtype | None:
        """The type that its matrix instructions multiply."""
        if self.arch.startswith("gfx94"):
            return torch.float8_e4m3fnuz
        return torch.float8_e4m3fn if self.sm >= 89 or self.arch.startswith(("gfx95", "gfx12")) else None


def selected(device: torch.device) -> torch.cuda.device:
    """Triton launches on the current device, whichever one its arguments are on."""
    return torch.cuda.device(device.index if device.type == "cuda" else -1)
