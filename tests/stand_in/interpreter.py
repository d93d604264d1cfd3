"""Short cuts through Triton's interpreter, which spends most of its time on working out the same types again."""

import functools

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

_ON_INTEGERS = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "less_than": np.less}
_ON_INTEGERS |= {"greater_equal": np.greater_equal}
_SIZES = {}


def hasten(patch):
    patched = set()

    def patch_once(function, patch_language=interpreter._patch_lang):
        """The interpreter would do it at every call inside a kernel."""
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch_language(function)

    def launch(executor, *arguments, launch=interpreter.GridExecutor.__call__, **options):
        patched.clear()
        return launch(executor, *arguments, **options)

    patch.setattr(interpreter, "_patch_lang", patch_once)
    patch.setattr(interpreter.GridExecutor, "__call__", launch)
    patch.setattr(interpreter, "_get_np_dtype", _by_name(interpreter._get_np_dtype))
    patch.setattr(tl.tensor, "__init__", _make_tensor)
    semantic = interpreter.interpreter_semantic
    for name, function in _ON_INTEGERS.items():
        patch.setattr(semantic, name, _directly(function, tl.int32, getattr(semantic, name)))
    patch.setattr(semantic, "and_", _directly(np.logical_and, tl.int1, semantic.and_))


def _by_name(numpy_type):
    known = {}

    def remembered(kind):
        if kind.name not in known:
            known[kind.name] = numpy_type(kind)
        return known[kind.name]

    return remembered


@functools.cache
def _block_of(scalar, shape):
    return tl.block_type(scalar, list(shape))


def _make_tensor(tensor, handle, type, in_full=tl.tensor.__init__):
    if sizes := _SIZES.get(type.name):
        tensor.handle, tensor.type, tensor.dtype = handle, type, type.scalar
        tensor.shape, tensor.numel = sizes
    else:
        in_full(tensor, handle, type)
        _SIZES[type.name] = tensor.shape, tensor.numel


def _directly(function, kind, in_full):
    """Where both operands are of this kind, Triton's rules come to NumPy's."""

    def values_of(operand):
        if type(operand) is tl.tensor:
            data = operand.handle.data
            return data if operand.dtype.name == kind.name and data.dtype == wanted else None
        return (
            np.array([operand], wanted) if type(operand) is int and kind.is_int32() and abs(operand) < 2**31 else None
        )

    def operation(first, second, *more, **options):
        operands = values_of(first), values_of(second)
        if operands[0] is None or operands[1] is None:
            return in_full(first, second, *more, **options)
        data = function(*operands)
        scalar = tl.int1 if data.dtype == np.bool_ else kind
        is_block = any(type(operand) is tl.tensor and operand.type.is_block() for operand in (first, second))
        return tl.tensor(interpreter.TensorHandle(data, scalar), _block_of(scalar, data.shape) if is_block else scalar)

    wanted = np.int32 if kind.is_int32() else np.bool_
    return operation
