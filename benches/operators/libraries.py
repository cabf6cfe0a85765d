"""Times a contender that is a shared library behind native/operator.h."""

import ctypes
from ctypes import POINTER, c_char_p, c_double, c_size_t, c_void_p
from pathlib import Path

import numpy as np
from method import YARD
from problems import TYPES, Array, Problem, aligned, rng


class Tensor(ctypes.Structure):
    _fields_ = [("data", c_void_p), ("type", c_char_p), ("rank", c_size_t), ("dims", c_size_t * 4)]


class Setting(ctypes.Structure):
    _fields_ = [("name", c_char_p), ("value", c_double)]


class Operator(ctypes.Structure):
    _fields_ = [
        *(("name", c_char_p), ("variant", c_char_p), ("threads", c_size_t)),
        *(("inputs", Tensor * 3), ("output", Tensor), ("settings", POINTER(Setting)), ("setting_count", c_size_t)),
    ]


def tensor(array: Array) -> Tensor:
    type_name = next(name for name, dtype in TYPES.items() if array.dtype == dtype)
    return Tensor(array.ctypes.data, type_name.encode(), array.ndim, array.shape)


def measure(path: Path, variant: str, problem: Problem, threads: int) -> tuple[float, float] | None:
    """Seconds for a call and the error of the answer, or None when the contender lacks the case."""
    library, clock = ctypes.CDLL(str(path)), ctypes.CDLL(str(YARD / "stopwatch.so"))
    library.operator_prepare.restype, clock.stopwatch.restype = c_void_p, c_double
    answer = getattr(library, "operator_answer", library.operator_run)
    problem = problem.channels_last() if variant == "nhwc" else problem
    first, *rest = problem.inputs
    x = aligned(np.zeros_like(first))
    y = x if problem.case["inplace"] else aligned(np.zeros(problem.wanted.shape, TYPES[problem.output_type]))
    settings = (Setting * len(problem.settings))(
        *(Setting(name.encode(), value) for name, value in problem.settings.items())
    )

    held, prepared = [], []
    for _ in range(problem.copies):
        inputs = [x, *map(aligned, rest)]
        names = problem.case.name.encode(), variant.encode()
        operator = Operator(*names, threads, tuple(map(tensor, inputs)), tensor(y), settings, len(settings))
        held.append((inputs, operator))
        prepared.append(c_void_p(library.operator_prepare(ctypes.byref(operator))))
        if not prepared[-1]:
            return None

    # The input arrives after preparing, and the one that is checked after timing, so no work on either can hide.
    x[...] = np.roll(first, 1)
    answer(prepared[0])
    seconds = clock.stopwatch(library.operator_run, (c_void_p * len(prepared))(*prepared), c_size_t(len(prepared)))
    y.view(np.uint8)[...] = 0xFF
    x[...] = first
    answer(prepared[rng.integers(len(prepared))])
    return seconds, problem.error(y)
