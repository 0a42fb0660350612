"""Stopping calls from another thread."""

import os
import threading

from . import _native

_ACTIVE = _native.active_flags()

_native.note_main_thread(threading.current_thread() is threading.main_thread())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _native.note_main_thread(True))


class CancelToken:
    """Calls inside `with token:` raise `Cancelled` once any thread has called `cancel`.

    The block's scope is that of a context variable, so it follows `asyncio.to_thread`.
    """

    def __init__(self) -> None:
        self._flag = _native.CancelFlag()

    def cancel(self) -> None:
        self._flag.set()

    @property
    def is_cancelled(self) -> bool:
        return self._flag.is_set()

    def __enter__(self) -> "CancelToken":  # noqa: PYI034 (Python 3.10 has no `Self`)
        _ACTIVE.set((*_ACTIVE.get(()), self._flag))
        return self

    def __exit__(self, *exception: object) -> None:
        flags = list(_ACTIVE.get(()))
        if self._flag in flags:
            flags.remove(self._flag)
        _ACTIVE.set(tuple(flags))
