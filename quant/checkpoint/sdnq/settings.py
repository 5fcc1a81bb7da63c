"""An SDNQ config: what it says about each layer, as the release that wrote it meant it.

sdnq raises its number ahead of each release. Writers before 0.1.0 are not on PyPI, so they are tested as 0.1.0 files
without a version.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ....errors import QuenchError
from ..locate import Located
from .codes import CodeType, code_type
from .patterns import Patterns

Version = tuple[int, ...]

LATEST = (0, 3, 0)
# The first release with each behaviour.
VERSIONED = (0, 1, 0)
NARROW_CONVS = (0, 1, 3)  # before it, convolutions under 4 bits were uint4
EIGHT_AS_MINIMUM = (0, 1, 6)  # before it, the key `8bit` also narrowed wider types
STRIDED_GROUPS = (0, 1, 9)  # before it, transposed convolutions were grouped along their inputs
SEED_OF_FOUR = (0, 2, 0)  # before it, the Hadamard seed was always 2 x 2
SUBNORMALS = (0, 2, 2)  # in packed floats

_DEFAULTS: dict[str, Any] = {
    "weights_dtype": "int8", "scale_dtype": None, "zero_point_dtype": None, "quantized_matmul_dtype": None,
    "group_size": 0, "hadamard_group_size": 256, "use_hadamard": False, "use_codebook": False,
    "use_codebook_scale": False, "use_quantized_matmul": False, "use_quantized_matmul_conv": False,
}  # fmt: skip
# Tensors cannot settle these, so two configs that disagree about them cannot be read safely.
_DECISIVE = ("weights_dtype", "scale_dtype", "zero_point_dtype", "use_hadamard", "hadamard_group_size")
_LATER_FIELDS = ("use_dynamic_quantization", "use_hadamard", "use_codebook", "modules_quant_config", "scale_dtype")
_MINIMUM = re.compile(r"(?=minimum|.*bits?$)(?:minimum)?-?_?(uint|int)?([0-9]{1,2})_?-?(?:bits?)?")


def fitted_groups(channels: int, size: int) -> int:
    """How many groups sdnq makes when it is asked for groups of `size`."""
    if size <= 0 or size >= channels:
        return 1
    if channels % size == 0:
        return channels // size
    # The largest divisor below the quotient. Divisors come in pairs, so the search can stop at the square root.
    small = [n for n in range(1, int(channels**0.5) + 2) if channels % n == 0]
    return max([n for n in small + [channels // n for n in small] if n < channels // size], default=1)


def hadamard_block(channels: int, size: int) -> int:
    block = min(1 << (size - 1).bit_length(), channels & -channels)
    return block if block >= 4 else 0


@dataclass(frozen=True)
class LayerSettings:
    version: Version
    type: CodeType
    scale_type: CodeType | None = None
    zero_type: CodeType | None = None
    matmul_type: CodeType | None = None
    group_size: int = 0
    hadamard: int = 0
    codebook: bool = False
    codebook_scale: bool = False
    matmul: bool = False
    matmul_conv: bool = False
    never_matmul: bool = False

    def for_kind(self, kind: str) -> LayerSettings:
        if kind.startswith("conv") and self.type.bits < 4 and self.version < NARROW_CONVS:
            return dataclasses.replace(self, type=code_type("uint4"))
        return self

    def matmul_active(self, kind: str, shape: tuple[int, ...]) -> bool:
        wanted = {"linear": self.matmul, "conv": self.matmul_conv}.get(kind, False) and not self.never_matmul
        unit = 8 if self.version < VERSIONED and self.type.integer else 16
        return wanted and all(size >= 32 and size % unit == 0 for size in shape[:2])

    def transposes(self, kind: str, shape: tuple[int, ...]) -> bool:
        """Whether ungrouped codes are stored as [the rest, outputs], for sdnq's matmul to take as they are."""
        return self.matmul_active(kind, shape) and self._direct()

    def _direct(self) -> bool:
        kind = self.type
        default = "int8" if kind.integer else "float8_e4m3fn" if kind.bits < 16 else "float16"
        target = self.matmul_type or code_type(default)
        if self.codebook or self.scale_type or self.zero_type or kind.bits > target.bits:
            return False
        if kind.flat or kind.minifloat or kind.integer != target.integer:
            return False
        return kind.signed or self.version >= SUBNORMALS

    def group_counts(self, kind: str, channels: int, svd: bool) -> set[int]:
        """The numbers of groups that these settings can give. Matmul may have been switched after quantizing."""
        if self.group_size:
            return {fitted_groups(channels, self.group_size)}
        power = self.type.bits + 1 + (kind == "linear") + 3 * self.codebook
        return {fitted_groups(channels, 2 ** (power + svd)), *([1] if self.type.bits >= 6 else [])}


class Settings:
    def __init__(self, fields: dict[str, Any], source: str, version: str | None = None) -> None:
        self.fields, self.source = fields, source
        marked = version or fields.get("sdnq_version")
        if marked is None:
            self.version: Version = LATEST if any(name in fields for name in _LATER_FIELDS) else (0, 0, 0)
        elif match := re.match(r"v?([0-9]{1,6})\.([0-9]{1,6})(?:\.([0-9]{1,6}))?", str(marked).strip()):
            self.version = tuple(int(part or 0) for part in match.groups())
        else:
            where = "" if version else f"{source}: "
            raise QuenchError(f"{where}sdnq_version must look like 0.2.1, not {marked!r:.40}.")
        self.marked, self.overridden = marked is not None, bool(version)
        defaults = dict(_DEFAULTS, hadamard_group_size=128) if self.version < SEED_OF_FOUR else _DEFAULTS
        self.base: dict[str, Any] = defaults | self._known(fields)
        overrides = self._table(fields.get("modules_quant_config"), "modules_quant_config")
        self.overrides = [self._known(self._table(changes, pattern)) for pattern, changes in overrides.items()]
        self.overridden_layers = Patterns(overrides, f"{source}: modules_quant_config")
        types = self._table(fields.get("modules_dtype_dict"), "modules_dtype_dict")
        self.types = [name.lower() for name in types]
        self.typed_layers = Patterns(types.values(), f"{source}: modules_dtype_dict")
        self.no_matmul = Patterns([fields.get("modules_to_not_use_matmul")], f"{source}: modules_to_not_use_matmul")
        self.convs = fields.get("quant_conv") is not False
        self.embeddings = bool(fields.get("quant_embedding"))
        self._type(self.base["weights_dtype"])

    def layer(self, key: str) -> LayerSettings:
        values = self.base | next((self.overrides[index] for index in self.overridden_layers.find(key)), {})
        scale_name, zero_name = values["scale_dtype"], values["zero_point_dtype"] or values["scale_dtype"]
        scale_type, zero_type, matmul_type = (
            None if name in (None, "none") else self._type(name)
            for name in (scale_name, zero_name, values["quantized_matmul_dtype"])
        )
        return LayerSettings(
            self.version,
            self._layer_type(key, self._type(values["weights_dtype"])),
            scale_type,
            zero_type,
            matmul_type,
            values["group_size"],
            max(values["hadamard_group_size"], 1) if values["use_hadamard"] else 0,
            values["use_codebook"],
            values["use_codebook_scale"],
            values["use_quantized_matmul"],
            values["use_quantized_matmul_conv"],
            bool(self.no_matmul.find(key)),
        )

    def _layer_type(self, key: str, kind: CodeType) -> CodeType:
        for name in (self.types[index] for index in self.typed_layers.find(key)):
            minimum = _MINIMUM.fullmatch(name)
            if not minimum:
                return self._type(name)
            bits = int(minimum[2])
            if kind.bits < bits or (name in ("8bit", "8bits") and kind.bits > 8 and self.version < EIGHT_AS_MINIMUM):
                return self._type(f"{'uint' if bits <= 4 or minimum[1] == 'uint' else 'int'}{bits}")
        return kind

    def _type(self, name: str) -> CodeType:
        try:
            return code_type(name, self.version >= SUBNORMALS or not self.marked)
        except KeyError:
            raise QuenchError(
                f"{self.source} names the unknown type {name!r:.40}. Correct it, or update Quench if the model is new."
            ) from None

    def _table(self, value: Any, name: str) -> dict[str, Any]:
        if not isinstance(value or {}, dict):
            raise QuenchError(f"{self.source}: {name:.80} must be a JSON object, not {value!r:.80}.")
        return value or {}

    def _known(self, fields: Mapping[str, object]) -> dict[str, Any]:
        """The fields that matter for decoding, with their types checked."""
        known = {
            name: fields[name]
            for name, default in _DEFAULTS.items()
            if name in fields and (fields[name] is not None or default is None)
        }
        for name, value in known.items():
            expected = str if _DEFAULTS[name] is None else type(_DEFAULTS[name])
            if value is not None and type(value) is not expected:
                raise QuenchError(f"{self.source}: {name} must be of type {expected.__name__}, not {value!r:.80}.")
        return known


def find_settings(found: Located, config: Mapping[str, Any], version: str | None) -> Settings | None:
    """None if the model has no quantization config."""
    sources = {
        str(found.folder / "quantization_config.json"): found.json("quantization_config.json"),
        str(found.folder / "config.json"): config.get("quantization_config"),
    }
    present = {source: fields for source, fields in sources.items() if fields is not None}
    for source, fields in present.items():
        if not isinstance(fields, dict):
            raise QuenchError(f"{source}: quantization_config must be a JSON object, not {fields!r:.80}.")
        method = fields.get("quant_method", "sdnq" if "weights_dtype" in fields else None)
        if str(method).lower().removeprefix("quantizationmethod.") not in ("sdnq", "sdnq_training"):
            raise QuenchError(
                f"{source} has the quant_method {method!r:.40}, and Quench reads only sdnq. "
                "Use a float or SDNQ version of the model."
            )
    if len(present) == 2:
        (source, first), (_, second) = present.items()
        for name in _DECISIVE:
            if name in first and name in second and first[name] != second[name]:
                raise QuenchError(
                    f"{source} contradicts config.json: {name} is {first[name]!r:.40} in one and "
                    f"{second[name]!r:.40} in the other. Correct or remove the wrong one."
                )
    return next((Settings(fields, source, version) for source, fields in present.items()), None)
