"""All that we use of Numba beyond its extension API, with flags for whether it is there.

Without `CAN_CACHE`, each process compiles for itself. Without `HAS_NATIVE_CALLS`, Python's threads
call a kernel's tasks. Both are slower, and give the same results.
"""

import pickle
from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any, Final

import numba
from llvmlite import ir


def _find(name: str) -> Any:
    try:
        return resolve_name(f"numba.{name}")
    except (ImportError, AttributeError):
        return None


def _has(*names: str) -> bool:
    return all(_find(name) is not None for name in names)


# A change of calling convention would show only as a crash, so names alone cannot vouch for it.
_IS_CHECKED: Final = (0, 62) <= tuple(map(int, numba.__version__.split(".")[:2])) <= (0, 68)

compiler_lock: Final = _find("core.compiler_lock:global_compiler_lock")
user_cache_dir: Final = _find("misc.appdirs:user_cache_dir")
_NullCache: Any = _find("core.caching:NullCache")
_rebuild: Final = _find("core.compiler:CompileResult._rebuild")
_dumps: Final = _find("core.serialize:dumps")
_runtime: Any = _find("core.runtime:rtsys") if _IS_CHECKED else None
_options: Final = _find("core.cpu:CPUTargetOptions")

CAN_CACHE: Final = all((_NullCache, _rebuild, _dumps, user_cache_dir)) and _has(
    "core.compiler:CompileResult._reduce",
    "core.codegen:JITCPUCodegen.magic_tuple",
    "core.codegen:JITCodeLibrary.has_dynamic_globals",
    "core.base:BaseContext.refresh",
)
HAS_NATIVE_CALLS: Final = _IS_CHECKED and _has(
    "core.cpu:CPUTargetOptions._nrt",
    "core.callconv:CPUCallConv.return_user_exc",
    "core.callconv:CPUCallConv.return_native_none",
    "core.codegen:JITCodeLibrary.get_pointer_to_function",
    "core.funcdesc:FunctionDescriptor.llvm_cfunc_wrapper_name",
)


def options(*, from_python: bool, from_c: bool) -> dict[str, bool]:
    """Options for `njit` that leave out unused wrappers, and reference counts.

    Kernels allocate nothing, and threads would contend on the counts.
    """
    wanted = {"_nrt": False, "no_cpython_wrapper": not from_python, "no_cfunc_wrapper": not from_c}
    return {name: value for name, value in wanted.items() if hasattr(_options, name)}


def cache_with(
    dispatcher: Any, read: Callable[[str], bytes | None], write: Callable[[str, bytes], None]
) -> None:
    """Have `dispatcher` keep its code as bytes, under a name for each signature and processor."""
    if CAN_CACHE:
        dispatcher._cache = _Cache(read, write)


class _Cache(_NullCache or object):  # type: ignore[misc]
    def __init__(self, read: Callable[..., bytes | None], write: Callable[..., None]) -> None:
        self._read, self._write = read, write

    def load_overload(self, signature: Any, context: Any) -> Any:
        if hasattr(_runtime, "initialize"):
            _runtime.initialize(context)
        else:
            context.refresh()  # It slowly imports much that only compiling needs.
        payload = self._read(self._variant(signature, context.codegen()))
        return None if payload is None else _rebuild(context, *pickle.loads(payload))

    def save_overload(self, signature: Any, result: Any) -> None:
        if result.library.has_dynamic_globals:
            raise TypeError(f"the kernel for {signature} holds addresses and cannot be cached")
        self._write(self._variant(signature, result.codegen), _dumps(result._reduce()))

    def _variant(self, signature: Any, codegen: Any) -> str:
        return repr((str(signature), codegen.magic_tuple(), numba.__version__, HAS_NATIVE_CALLS))


# What follows needs `HAS_NATIVE_CALLS`.


def c_address(dispatcher: Any, signature: tuple[Any, ...]) -> int:
    """The address of a kernel as a C function."""
    dispatcher.compile(signature)
    code = dispatcher.overloads[signature]
    return int(code.library.get_pointer_to_function(code.fndesc.llvm_cfunc_wrapper_name))


def call_for_task(
    builder: ir.IRBuilder, kernel: ir.Function, arguments: list[Any], task: ir.Value
) -> Any:
    """Call `kernel` on the LLVM `arguments` of an earlier call, and return whether it raised.

    Those are places for the result and for an exception, then the members of `work`, then the rest.
    """
    result, error, team, _, *rest = arguments
    outputs = [builder.alloca(pointer.type.pointee) for pointer in (result, error)]
    status = builder.call(kernel, [*outputs, team, task, *rest], attrs=["noinline"])
    return builder.icmp_signed(">", status, ir.Constant(status.type, 0))


def leave_kernel(context: Any, builder: ir.IRBuilder, failed: ir.Value) -> None:
    """Return from the kernel that is being built, or raise `IndexError` if `failed`."""
    with builder.if_then(failed, likely=False):
        context.call_conv.return_user_exc(builder, IndexError)
    context.call_conv.return_native_none(builder)
