"""A decoder of formats 1 to 3 in plain numpy, written from docs/file-format.md. It shares no code with Quench."""

import json
import re

import numpy as np

_STORAGE = {"U8": "u1", "I64": "<i8", "F16": "<f2", "F32": "<f4", "BF16": "<u2"}
_PLANES = ("codes", "scale", "zero", "up", "down", "outer", "smooth", "outer_zero", "levels")


def decode_file(path):
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    metadata, tensors = header.pop("__metadata__"), {}
    assert metadata["quench.format_version"] in ("1", "2", "3")
    for name in json.loads(metadata.get("quench.signposts", "{}")).get("tensors", ()):
        del header[name]
    for name, record in header.items():
        first, last = record["data_offsets"]
        array = np.frombuffer(data[start + first : start + last], _STORAGE[record["dtype"]]).reshape(record["shape"])
        tensors[name] = (array.astype("<u4") << 16).view("<f4") if record["dtype"] == "BF16" else array.copy()
    for key, record in json.loads(metadata["quench.weights"]).items():
        parts = []
        for number, segment in enumerate(record["segments"]):
            planes = {p: tensors.pop(f"{key}.{number}.{p}", None) for p in _PLANES}
            parts.append(_segment(segment, **planes))
        tensors[key] = np.concatenate(parts)
    return tensors


def unpack_rows(packed, bits, columns):
    padded = columns if bits in (8, 16) else (columns + 7) // 8 * 8
    stream = np.unpackbits(packed, axis=1, bitorder="little").astype(np.int64)
    assert stream.shape[1] == padded * bits
    codes, done = 0, 0
    for width in [8] * (bits // 8) + [width for width in (4, 2, 1) if bits % 8 & width]:
        field = stream[:, done * padded : (done + width) * padded].reshape(len(packed), padded, width)
        codes = codes + field @ 2 ** np.arange(done, done + width)
        done += width
    return codes[:, :columns]


def _segment(record, codes, scale, zero, up, down, outer, smooth, outer_zero, levels):
    name, shape, kind = record["dtype"], record["shape"], record["kind"]
    columns = shape[0] if kind == "conv_transpose" else int(np.prod(shape[1:]))
    bits = int(re.search(r"\d+", name)[0])
    codes = unpack_rows(codes, bits, columns).reshape(len(codes), -1, record["group"])
    scale = np.repeat(scale, record.get("block", 1), 0)[: len(codes)]
    if scale.dtype == np.uint8:
        scale = _scales(record["scale_dtype"], scale, codes.shape[1], outer if levels is None else None)
        zero = None if zero is None else _scales(record["scale_dtype"], zero, codes.shape[1], outer_zero)
    if levels is not None:
        matrix = np.clip(np.rint(levels[codes] * scale[..., None].astype(np.float32)), -127, 127) * outer[..., None]
    elif name.startswith("codebook"):
        matrix = np.take_along_axis(scale, codes, 2).astype(np.float64)
    else:
        matrix = _values(name, bits, codes).astype(np.float64) * scale[..., None]
        matrix = matrix if zero is None else matrix + zero[..., None]
    if kind == "conv_transpose":
        weight = matrix.reshape(-1, columns).T
    else:
        weight = matrix.reshape(shape[0], -1, shape[1]).swapaxes(1, 2).reshape(shape[0], -1)
    low_rank = up.astype(np.float64) @ down.astype(np.float64) if record["rank"] else 0.0
    last = record.get("algorithm", "").startswith("W4A4_SVD")
    weight = weight if last else weight + low_rank
    if size := abs(record["hadamard"]):
        by_fours = record["hadamard"] in [4**n for n in range(1, 8)]
        seed = np.ones((4, 4)) - 2 * np.fliplr(np.eye(4)) if by_fours else np.array([[1, 1], [1, -1]])
        rotation = np.ones((1, 1))
        while len(rotation) < size:
            rotation = np.kron(rotation, seed)
        weight = weight.reshape(-1, size) @ rotation / np.sqrt(size)
    if smooth is not None:
        weight = weight.reshape(*shape[:2], -1) * smooth[:, None]
    return weight.reshape(shape) + (low_rank if last else 0.0)


def _scales(name, packed, groups, outer):
    bits = int(re.search(r"\d+", name)[0])
    values = _values(name, bits, unpack_rows(packed, bits, groups))
    return values if outer is None else values * np.repeat(outer.astype(np.float64), groups // outer.shape[1], 1)


def _values(name, bits, codes):
    if name == "float8_e8m0fnu":
        return np.where(codes > 0, 2.0 ** (codes - 127), 0)
    if name.startswith("uint"):
        return codes
    if name == "w4a4":
        return np.where(codes > 7, codes - 16, codes)
    if name.startswith("int"):
        return np.where(codes > 127, codes - 256, codes) if bits == 8 else codes - 2 ** (bits - 1)
    exponent, mantissa = map(int, re.search(r"e(\d+)m(\d+)", name).groups())
    x, f = codes // 2**mantissa % 2**exponent, codes % 2**mantissa / 2**mantissa
    bias = 2 ** (exponent - 1) - 1 + name.endswith("fnuz")
    lowest = np.where(f > 0, (1 + f) * 2.0**-bias, 0) if name.endswith("_nosub") else f * 2.0 ** (1 - bias)
    values = np.where(x > 0, (1 + f) * 2.0 ** (x - bias), lowest) * (-1) ** (codes >> (exponent + mantissa))
    if name.endswith("fnuz"):
        return np.where(codes == 128, 0, values)
    not_finite = {"float8_e4m3fn": codes % 128 == 127, "float8_e5m2": x == 31}.get(name, False)
    return np.where(not_finite, 0, values)
