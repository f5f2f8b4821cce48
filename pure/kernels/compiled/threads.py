"""Run part of a kernel on torch's own threads, through ``torch_parallel_for`` of its stable C interface.

Numba's ``prange`` would start a second pool, whose idle threads spin against torch's, and which aborts in a forked
process. This way ``torch.set_num_threads`` holds, and a ``DataLoader``'s workers run on one thread as torch does.
"""

import contextlib
import ctypes
from pathlib import Path
from typing import Any

import torch
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_SYMBOL = "regrow_parallel_for"
_INDEX = ir.IntType(64)
_ADDRESS = cgutils.voidptr_t
_TASK = ir.FunctionType(ir.VoidType(), [_INDEX, _INDEX, _ADDRESS])
_PARALLEL_FOR = ir.FunctionType(ir.IntType(32), [_INDEX, _INDEX, _INDEX, _ADDRESS, _ADDRESS])


def _torch_parallel_for() -> int:
    for name in ("libtorch_cpu.so", "libtorch_cpu.dylib", "torch_cpu.dll"):
        if (path := Path(torch.__file__).parent / "lib" / name).exists():
            with contextlib.suppress(AttributeError):
                return ctypes.cast(ctypes.CDLL(str(path)).torch_parallel_for, ctypes.c_void_p).value or 0
    raise ImportError("the folder 'lib' of this torch has no library torch_cpu with torch_parallel_for")


binding.add_symbol(_SYMBOL, _torch_parallel_for())


@intrinsic
def in_parallel(typing: Any, task: Any, count: Any, grain: Any, arguments: Any) -> Any:
    """Call ``task(start, stop, *arguments)`` for ranges that cover ``range(count)``, at most one for each thread.

    There is at most one range for each ``grain`` items. No result may depend on where the ranges are cut. If the
    task returns a bool, so does this: whether it was true for every range.
    """
    task_signature = typing.resolve_function_type(task, (types.int64, types.int64, *arguments), {})
    answers = task_signature.return_type == types.boolean

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        compiled = task.dispatcher.overloads[task_signature.args]
        context.add_linking_libs([compiled.library])
        shared = ir.LiteralStructType([values[3].type, cgutils.bool_t, cgutils.bool_t])  # arguments, raised, was false
        entry = ir.Function(builder.module, _TASK, builder.module.get_unique_name("regrow_task"))
        entry.linkage = "internal"
        inner = ir.IRBuilder(entry.append_basic_block())
        seen = inner.bitcast(entry.args[2], shared.as_pointer())
        passed = [*entry.args[:2], *cgutils.unpack_tuple(inner, inner.extract_value(inner.load(seen), 0))]
        kinds = zip(passed, (types.int64, types.int64, *arguments), task_signature.args, strict=True)
        passed = [context.cast(inner, *one) for one in kinds]
        status, result = context.call_internal_no_propagate(inner, compiled.fndesc, compiled.signature, passed)
        with inner.if_then(status.is_error):
            inner.store(cgutils.true_bit, cgutils.gep_inbounds(inner, seen, 0, 1))
        if answers:
            with inner.if_then(inner.not_(result)):
                inner.store(cgutils.true_bit, cgutils.gep_inbounds(inner, seen, 0, 2))
        inner.ret_void()

        slot = cgutils.alloca_once(builder, shared)
        builder.store(builder.insert_value(shared(None), values[3], 0), slot)
        sizes = [context.cast(builder, values[index], signature.args[index], types.int64) for index in (1, 2)]
        addresses = [builder.bitcast(pointer, _ADDRESS) for pointer in (entry, slot)]
        parallel_for = cgutils.get_or_insert_function(builder.module, _PARALLEL_FOR, _SYMBOL)
        refused = cgutils.is_not_null(builder, builder.call(parallel_for, [_INDEX(0), *sizes, *addresses]))
        with builder.if_then(builder.or_(refused, builder.load(cgutils.gep_inbounds(builder, slot, 0, 1))), False):
            context.call_conv.return_user_exc(builder, RuntimeError, ("A thread of a compiled kernel failed.",))
        if answers:
            return builder.not_(builder.load(cgutils.gep_inbounds(builder, slot, 0, 2)))
        return context.get_dummy_value()

    return task_signature.return_type(task, count, grain, arguments), generate
