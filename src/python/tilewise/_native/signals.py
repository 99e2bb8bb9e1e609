"""Lets Ctrl-C, or any signal whose handler raises, end a long call on the CPU.

Python runs signal handlers only on the main thread, and only between bytecodes. So the library
calls back about ten times a second, and the callback runs them.
"""

import ctypes
from collections.abc import Generator

ShouldStop = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)

_raised: list[BaseException] = []


def _run_handlers() -> Generator[bool, object, None]:
    """Yields whether a handler has raised.

    In a function, a pending handler would run before the first `try`, and ctypes would swallow its
    exception. A generator resumes inside the `try`.
    """
    while True:
        try:
            while True:
                yield bool(_raised)
                ctypes.pythonapi.PyErr_CheckSignals()
        except GeneratorExit:
            return
        except BaseException as exception:
            _raised.append(exception)


def take_exception() -> BaseException:
    """What ended the latest call."""
    return _raised.pop()


_callback = _run_handlers()
next(_callback)
should_stop = ShouldStop(_callback.send)
