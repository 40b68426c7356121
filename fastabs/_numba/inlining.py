"""Helpers: functions that exist only inside the kernels that call them.

Numba's `register_jitable` optimises each one and emits machine code for it, which never runs. It also keeps
one build for each signature, so a helper would get the fast-math flags of whichever kernel came first.
"""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import numba
from numba import types
from numba.core import compiler
from numba.core.codegen import JITCodeLibrary
from numba.core.imputils import lower_builtin
from numba.core.registry import cpu_target
from numba.core.targetconfig import ConfigStack
from numba.core.typing.templates import AbstractTemplate, fold_arguments, infer_global

from fastabs._numba.pipeline import StepCompiler, is_step_compilation


def register_helper(function: Callable[..., Any], *, nrt: bool) -> None:
    """Let compiled code call `function`. It inherits its caller's fast-math flags."""

    def compile_for(arguments: Any) -> Any:
        caller = ConfigStack.top_or_none() or compiler.Flags()
        uses_nrt = nrt and (caller.nrt or not caller.is_set("nrt"))
        return _compile_helper(
            function,
            tuple(map(types.unliteral, arguments)),
            uses_nrt,
            frozenset(caller.fastmath.flags),
            StepCompiler if is_step_compilation.get() else compiler.Compiler,
        )

    class CallTemplate(AbstractTemplate):
        key = staticmethod(function)

        def generic(self, arguments: Any, keywords: Any) -> Any:
            parameters = inspect.signature(function)
            folded = fold_arguments(
                parameters,
                arguments,
                keywords,
                lambda index, parameter, value: value,
                lambda index, parameter, default: types.Omitted(default),
                None,
            )
            return compile_for(folded).signature.replace(pysig=parameters)

    infer_global(function, types.Function(CallTemplate))

    @lower_builtin(function, types.VarArg(types.Any))
    def lower_call(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        build = compile_for(signature.args)
        context.add_linking_libs([build.library])
        return context.call_internal(builder, build.fndesc, build.signature, arguments)


class _UnoptimizedLibrary(JITCodeLibrary):
    """Code that is only ever linked into another library, which optimises it."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


@cache
def _compile_helper(
    function: Callable[..., Any], arguments: Any, nrt: bool, fastmath: frozenset[str], pipeline: type
) -> Any:
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.forceinline = True
    flags.nrt, flags.fastmath, flags.error_model = nrt, set(fastmath), "numpy"
    flags.boundscheck = bool(numba.config.BOUNDSCHECK)
    typing, target = cpu_target.typing_context, cpu_target.target_context
    library = _UnoptimizedLibrary(target.codegen(), function.__qualname__)
    return compiler.compile_extra(typing, target, function, arguments, None, flags, {}, library, pipeline)
