"""Triton's interpreter, made right for bfloat16 and quick enough for whole models.

Import this before any kernel is defined. It changes Triton for the rest of the process.
"""

import dataclasses
import functools
import operator
import os

os.environ["TRITON_INTERPRET"] = "1"

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from core_gpu_kernels.tuning import Tile, Tuning

INTERPRETER = Tuning(
    processors=0,
    elements=1 << 19,
    fitted=True,
    decode=Tile(128, 128, warps=1, stages=1),
    prefill=Tile(256, 128, warps=1, stages=1),
    product=Tile(128, 512, warps=1, stages=1),
    bulk=Tile(256, 512, warps=1, stages=1),
    depth=256,
    decode_buckets=(1, 4, 32),
    mixed_buckets=(16, 128),
)
"""Launch settings with large tiles: the interpreter pays per operation, hardly per element."""

semantic = interpreter.interpreter_semantic
_promote_operands, _operands = semantic.binary_op_type_checking_impl, {}
_cast, _atomic = InterpreterBuilder.cast_impl, InterpreterBuilder.create_atomic_rmw
_patch_lang, _patched_for = interpreter._patch_lang, set()
_init_block_type, _block_types = tl.block_type.__init__, {}
_init_tensor, _tensors = tl.tensor.__init__, {}
_numpy_dtype, _numpy_dtypes = interpreter._get_np_dtype, {}


def _widened(x):
    """The interpreter keeps bfloat16 as integers, and would multiply those."""
    if x.dtype.scalar != tl.bfloat16:
        return x
    return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def cast(builder, x, target):
    """Hardware rounds to the nearest even, where the interpreter truncates."""
    if target.scalar != tl.bfloat16:
        return _cast(builder, _widened(x), target)
    wide = _widened(x).data.astype(np.float32)
    bits = wide.view(np.uint32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return TensorHandle(np.where(np.isnan(wide), 0x7FC0, rounded).astype(np.uint16), tl.bfloat16)


def dot(builder, a, b, sums, *_):
    """Hardware treats every row of a tile alike. The interpreter's BLAS does not on all hosts."""
    a, b = (np.ascontiguousarray(_widened(x).data, sums.data.dtype) for x in (a, b))
    return TensorHandle(np.einsum("...ij,...jk->...ik", a, b) + sums.data, sums.dtype.scalar)


def atomic(builder, operation, *arguments):
    """Triton 3.6 reads the arrays as contiguous, even those that are broadcast."""
    dense = (TensorHandle(np.ascontiguousarray(x.data), x.dtype) for x in arguments[:3])
    return _atomic(builder, operation, *dense, *arguments[3:])


def high_product(a, b):
    """Of 64-bit words, which the interpreter takes one at a time."""
    (a_high, a_low), (b_high, b_low) = (np.divmod(x.view(np.uint64), 1 << 32) for x in (a, b))
    middle = a_high * b_low + (a_low * b_low >> 32)
    return a_high * b_high + (middle >> 32) + ((a_low * b_high + (middle & 0xFFFFFFFF)) >> 32)


def patch_lang(function):
    """The interpreter rewrites all of `tl` at each call of a kernel or helper. Once will do."""
    if function.__module__ not in _patched_for:
        _patched_for.add(function.__module__)
        _patch_lang(function)
        # Triton 3.6 calls `int` on an array of one element, which numpy 2.4 refuses.
        tl.tensor.__index__ = lambda self: int(self.handle.data.item())
    return interpreter._LangPatchScope()


def init_block_type(self, element, shape):
    """Working out the same types again and again is most of the interpreter's time."""
    key = element.name, *map(operator.index, shape)
    if key not in _block_types:
        _init_block_type(self, element, list(shape))
        _block_types[key] = vars(self) | {"sides": key[1:]}
    self.__dict__ = _block_types[key]


def init_tensor(self, handle, kind):
    if (known := _tensors.get(kind.name)) is None:
        _init_tensor(self, None, kind)
        known = _tensors[kind.name] = dict(vars(self))
    self.__dict__.update(known, handle=handle)


@functools.cache
def _common_sides(left, right):
    return np.broadcast_shapes(left, right)


def broadcast(left, right):
    """Triton's rule is numpy's."""
    own = getattr(left.type, "sides", ()), getattr(right.type, "sides", ())
    sides = _common_sides(*own)

    def spread(x):
        data = np.empty(sides, x.handle.data.dtype)
        data[...] = x.handle.data
        return tl.tensor(TensorHandle(data, x.handle.dtype), tl.block_type(x.dtype, sides))

    return left if own[0] == sides else spread(left), right if own[1] == sides else spread(right)


def operands(left, right, *flags, **named):
    """Triton promotes the types of each kind of binary operation once, and numpy broadcasts."""
    kinds = (x.type.name if type(x) is tl.tensor else (type(x), repr(x)) for x in (left, right))
    key = *kinds, *flags, *named.items()
    if (known := _operands.get(key)) is None:
        promoted = _promote_operands(left, right, *flags, **named)
        known = _operands[key] = [
            (x.type, x.handle.data.flat[:1], x.handle.dtype) for x in promoted
        ]
    return _operand(left, *known[0]), _operand(right, *known[1])


def _operand(x, kind, number, element):
    if type(x) is not tl.tensor:
        return tl.tensor(TensorHandle(number, element), kind)
    if x.dtype.name != kind.scalar.name:
        x = semantic.cast(x, kind.scalar)
    return x if x.type.name == kind.name else tl.tensor(x.handle, kind)


def numpy_dtype(kind):
    if kind.name not in _numpy_dtypes:
        _numpy_dtypes[kind.name] = _numpy_dtype(kind)
    return _numpy_dtypes[kind.name]


tl.block_type.__init__, tl.tensor.__init__ = init_block_type, init_tensor
semantic.broadcast_impl_value, semantic.binary_op_type_checking_impl = broadcast, operands
TensorHandle.__post_init__ = lambda _: None
interpreter._get_np_dtype = numpy_dtype
InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot = cast, dot
InterpreterBuilder.create_atomic_rmw = atomic
interpreter.np_umulhi_u64 = high_product
interpreter._patch_lang = patch_lang
# Tensors are on the host already, and the copying would keep them alive in a cycle.
interpreter.GridExecutor._init_args_hst = lambda _, args, kwargs: (args, kwargs)
interpreter.GridExecutor._restore_args_dev = lambda *_: None
# It would compute every integer sum twice, for an assertion that is switched off.
interpreter.interpreter_builder.options = dataclasses.replace(
    interpreter.interpreter_builder.options, sanitize_overflow=False
)
