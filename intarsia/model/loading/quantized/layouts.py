"""Knows how each library stores a quantized matrix. The tensors' names and types say which layout a matrix has."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from jaxtyping import UInt8

from intarsia.model.loading.quantized.tensor import QuantizedTensor
from intarsia.model.loading.weight_files import StoredTensor
from intarsia.model.quantization import MXFP4, NVFP4, Quantization
from intarsia.ops.dtypes import FP8, INT4, POWER_OF_TWO
from intarsia.ops.quantization import Scheme

_FP8_SCALES = ("weight_scale_inv", "weight_scale", "qscale_weight", "scale")  # Each is a factor, whatever its name.
_AWQ_NIBBLE_OF_OUTPUT = [0, 4, 1, 5, 2, 6, 3, 7]
_WORD_NIBBLES = 8
_ONE_IN_EACH_NIBBLE = 0x11111111
_SCALE_TYPES = ("float16", "bfloat16", "float32")


def open_quantized(
    quantization: Quantization, name: str, find: Callable[[str], StoredTensor | None]
) -> QuantizedTensor | None:
    """Opens a quantized matrix. Returns None if the files hold the tensor as it is, or not at all."""
    if not name.endswith(".weight"):
        return None
    module = _Module(name.removesuffix(".weight"), quantization, find)
    if codes := module.find("qweight"):
        return module.awq(codes) if quantization.method == "awq" else module.gptq(codes)
    if codes := module.find("weight_blocks"):
        return module.mxfp4(codes, module.need("weight_scales"))
    if codes := module.find("weight_packed"):
        if codes.dtype != np.uint8:
            return module.compressed_int4(codes)
        scales = module.need("weight_scale")
        if scales.dtype == FP8:
            return module.nvfp4(codes, "weight_global_scale", is_divisor=True)
        return module.mxfp4(codes, scales)
    if codes := module.find("weight"):
        if codes.dtype == FP8:
            return module.fp8(codes)
        if codes.dtype == np.uint8 and quantization.method == "modelopt":
            return module.nvfp4(codes, "weight_scale_2", is_divisor=False)
    return None


@dataclass(frozen=True)
class _Module:
    name: str
    quantization: Quantization
    find_tensor: Callable[[str], StoredTensor | None]

    def find(self, part: str) -> StoredTensor | None:
        return self.find_tensor(f"{self.name}.{part}")

    def need(self, *parts: str) -> StoredTensor:
        """Returns the first of these parts that is there, or raises a ValueError."""
        for part in parts:
            if tensor := self.find(part):
                return tensor
        raise ValueError(f"The quantized weights lack the tensor {self.name}.{parts[0]}.")

    def fp8(self, codes: StoredTensor) -> QuantizedTensor:
        """Opens an FP8 matrix, which has one scale, or one for each output, or one for each block."""
        self._check(len(codes.shape) == 2)
        outputs, inputs = codes.shape
        scales = self.need(*_FP8_SCALES)
        # Libraries add or drop axes of length 1, so the config's blocks come first.
        configured_outputs, configured_inputs = self.quantization.fp8_block
        grid = -(-outputs // configured_outputs), -(-inputs // configured_inputs)
        if math.prod(grid) != math.prod(scales.shape):
            grid = math.prod(scales.shape[:1]), math.prod(scales.shape[1:])
        block_outputs = self._extent(outputs, grid[0], configured_outputs)
        scheme = Scheme(FP8, self._extent(inputs, grid[1], configured_inputs), np.dtype(np.float32))

        def read_codes(outputs: range, inputs: range) -> np.ndarray:
            return self._without_nan("weight", codes.read(_index(outputs, inputs))).view(np.uint8)

        def read_scales(outputs: range) -> np.ndarray:
            stored = scales.read(()).reshape(grid)
            if stored.dtype == np.uint8:
                stored = stored.view(POWER_OF_TWO)
            return stored.astype(np.float32)[np.arange(outputs.start, outputs.stop) // block_outputs]

        return QuantizedTensor(self.name, scheme, codes.shape, read_codes, read_scales)

    def mxfp4(self, codes: StoredTensor, scales: StoredTensor) -> QuantizedTensor:
        """Opens an MXFP4 matrix. gpt-oss gives a group's 16 bytes an axis of their own."""
        self._check(len(scales.shape) == 2 and codes.dtype.itemsize == scales.dtype.itemsize == 1)
        outputs, groups = scales.shape
        inputs = groups * MXFP4.group_size
        self._check(codes.shape in ((outputs, inputs // 2), (outputs, groups, MXFP4.group_size // 2)))

        def read_scales(outputs: range) -> np.ndarray:
            return scales.read(_index(outputs)).view(POWER_OF_TWO)

        return QuantizedTensor(self.name, MXFP4, (outputs, inputs), partial(_read_fp4, codes), read_scales)

    def nvfp4(self, codes: StoredTensor, global_part: str, is_divisor: bool) -> QuantizedTensor:
        """Opens an NVFP4 matrix, which has FP8 scales for its groups and one global scale.

        ModelOpt multiplies by the global scale, and compressed-tensors divides by it.
        """
        scales = self.need("weight_scale")
        global_scale = self.need(global_part)
        self._check(len(scales.shape) == 2 and scales.dtype == FP8)
        self._check(math.prod(global_scale.shape) == 1 and global_scale.dtype.name in _SCALE_TYPES)
        outputs, groups = scales.shape
        inputs = groups * NVFP4.group_size
        self._check(codes.shape == (outputs, inputs // 2))

        def read_scales(outputs: range) -> np.ndarray:
            return self._without_nan("weight_scale", scales.read(_index(outputs)))

        def read_global_scale() -> np.float32:
            stored = np.float32(global_scale.read(()).item())
            if not np.isfinite(stored) or (is_divisor and stored == 0):
                raise ValueError(f"{self.name}.{global_part} is {stored}, which cannot scale a weight.")
            return np.reciprocal(stored) if is_divisor else stored

        tensor = QuantizedTensor(self.name, NVFP4, (outputs, inputs), partial(_read_fp4, codes), read_scales)
        return replace(tensor, read_global_scale=read_global_scale)

    def compressed_int4(self, codes: StoredTensor) -> QuantizedTensor:
        """Opens compressed-tensors' int4.

        A word holds 8 inputs of one output. A word of zero points holds 8 outputs.
        """
        scales = self.need("weight_scale")
        zero_points = self.find("weight_zero_point")
        self._check(codes.dtype == np.int32 and len(codes.shape) == len(scales.shape) == 2)
        outputs, inputs = codes.shape[0], codes.shape[1] * _WORD_NIBBLES
        # Experts that are stored in one tensor come without a shape of their own, and have no padded words.
        if (shape := self.find("weight_shape")) and shape.shape == (2,):
            outputs, inputs = map(int, shape.read(()))
        self._check(codes.shape == (outputs, -(-inputs // _WORD_NIBBLES)) and scales.shape[0] == outputs)

        def read_codes(outputs: range, inputs: range) -> np.ndarray:
            return _from_words(inputs, lambda words: _nibbles(codes.read(_index(outputs, words))))

        def read_zero_points(outputs: range) -> np.ndarray:
            assert zero_points
            return _from_words(outputs, lambda words: _nibbles(zero_points.read(_index(words)).T)).T

        if zero_points:
            self._check(zero_points.shape == (-(-outputs // _WORD_NIBBLES), scales.shape[1]))
        elif self.quantization.expected.has_zero_points:
            self.need("weight_zero_point")
        groups = self.find("weight_g_idx")
        scheme = self._int4_scheme(inputs, scales.shape[1], scales)
        return QuantizedTensor(
            self.name,
            replace(scheme, has_zero_points=bool(zero_points), is_reordered=bool(groups)),
            (outputs, inputs),
            read_codes,
            lambda outputs: scales.read(_index(outputs)),
            read_zero_points if zero_points else None,
            groups and partial(groups.read, ()),
        )

    def gptq(self, codes: StoredTensor) -> QuantizedTensor:
        """Opens a GPTQ matrix, whose tensors are all (inputs, outputs).

        A word holds 8 inputs of one output. A word of zero points holds 8 outputs.
        """
        self._check(codes.dtype == np.int32 and len(codes.shape) == 2)
        expected = self.quantization.expected

        def read_codes(outputs: range, inputs: range) -> np.ndarray:
            return _from_words(inputs, lambda words: _nibbles(codes.read(_index(words, outputs)).T))

        def unpack_zero_points(words: np.ndarray) -> np.ndarray:
            # The offset was taken from the whole word, so a zero point of 0 has borrowed from its neighbour.
            return _nibbles(words.view(np.uint32) + self.quantization.zero_point_offset * _ONE_IN_EACH_NIBBLE)

        shape = codes.shape[1], codes.shape[0] * _WORD_NIBBLES
        tensor = self._by_inputs(shape, read_codes, unpack_zero_points if expected.has_zero_points else None)
        if groups := self.find("g_idx"):
            self._check(groups.shape == shape[1:])
            scheme = replace(tensor.scheme, is_reordered=expected.is_reordered)
            return replace(tensor, scheme=scheme, read_group_of_input=partial(groups.read, ()))
        return tensor

    def awq(self, codes: StoredTensor) -> QuantizedTensor:
        """Opens an AWQ matrix, whose tensors are all (inputs, outputs).

        A word holds 8 outputs, of which the even ones come first.
        """
        self._check(codes.dtype == np.int32 and len(codes.shape) == 2)

        def unpack(words: np.ndarray) -> np.ndarray:
            return _nibbles(words).reshape(-1, _WORD_NIBBLES).take(_AWQ_NIBBLE_OF_OUTPUT, 1).reshape(len(words), -1)

        def read_codes(outputs: range, inputs: range) -> np.ndarray:
            return _from_words(outputs, lambda words: unpack(codes.read(_index(inputs, words)))).T

        return self._by_inputs((codes.shape[1] * _WORD_NIBBLES, codes.shape[0]), read_codes, unpack)

    def _by_inputs(
        self,
        shape: tuple[int, int],
        read_codes: Callable[[range, range], np.ndarray],
        unpack_zero_points: Callable[[np.ndarray], np.ndarray] | None,
    ) -> QuantizedTensor:
        """Opens a matrix whose scales and zero points are stored as GPTQ and AWQ store them."""
        outputs, inputs = shape
        scales = self.need("scales")
        self._check(scales.shape[1:] == (outputs,))
        groups = range(scales.shape[0])
        scheme = self._int4_scheme(inputs, len(groups), scales)
        tensor = QuantizedTensor(self.name, scheme, shape, read_codes, lambda own: scales.read(_index(groups, own)).T)
        if unpack_zero_points is None:
            return tensor
        zero_points = self.need("qzeros")
        self._check(zero_points.dtype == np.int32 and zero_points.shape == (len(groups), -(-outputs // _WORD_NIBBLES)))

        def read_zero_points(outputs: range) -> np.ndarray:
            return _from_words(outputs, lambda words: unpack_zero_points(zero_points.read(_index(groups, words)))).T

        return replace(tensor, scheme=replace(scheme, has_zero_points=True), read_zero_points=read_zero_points)

    def _int4_scheme(self, inputs: int, groups: int, scales: StoredTensor) -> Scheme:
        self._check(scales.dtype.name in _SCALE_TYPES)
        return Scheme(INT4, self._extent(inputs, groups, self.quantization.expected.group_size), scales.dtype)

    def _without_nan(self, part: str, fp8: np.ndarray) -> np.ndarray:
        """Returns the values, or refuses them if one is NaN, which not every kernel would carry to the result."""
        if (fp8.view(np.uint8) | 0x80).max() == 0xFF:
            raise ValueError(f"{self.name}.{part} holds NaN.")
        return fp8

    def _extent(self, length: int, scales: int, configured: int) -> int:
        """Returns how much of an axis one scale covers. Only the config's own size may leave the last scale less."""
        if -(-length // configured) == scales:
            return min(configured, length)
        self._check(scales > 0 and length % scales == 0)
        return length // scales

    def _check(self, is_consistent: bool) -> None:
        if not is_consistent:
            method = self.quantization.method
            raise ValueError(f"The quantized tensors of {self.name} lack the shapes and types that {method} has.")


def _index(*ranges: range) -> tuple[slice, ...]:
    return tuple(slice(one.start, one.stop) for one in ranges)


def _read_fp4(codes: StoredTensor, outputs: range, inputs: range) -> UInt8[np.ndarray, "out in"]:
    """Reads codes that are stored two to a byte, with the even input in the low nibble."""
    return _nibbles(codes.read(_index(outputs)).reshape(len(outputs), -1))[:, inputs.start : inputs.stop]


def _nibbles(words: np.ndarray) -> UInt8[np.ndarray, "lines nibbles"]:
    """Unpacks words into nibbles along the last axis, with each word's lowest first."""
    pairs = np.ascontiguousarray(words).view(np.uint8).astype(np.uint16)
    return ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)


def _from_words(wanted: range, unpack: Callable[[range], np.ndarray]) -> UInt8[np.ndarray, "lines wanted"]:
    """Unpacks the words that hold the wanted nibbles, and drops their others."""
    first_word, lead = divmod(wanted.start, _WORD_NIBBLES)
    return unpack(range(first_word, -(-wanted.stop // _WORD_NIBBLES)))[:, lead : lead + len(wanted)]
