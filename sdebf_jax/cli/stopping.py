"""End the command promptly on Ctrl-C or SIGTERM, wherever it is.

A KeyboardInterrupt lets a sweep save its checkpoint, but cannot be relied on. Python drops one
that is raised in a garbage collector's callback, an import may catch it, and none is raised while
compiled code waits for another process. So a thread ends the process if it does not end itself.
"""

import contextlib
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import NoReturn

from sdebf_jax.output_files import discard_unfinished

GRACE_SECONDS = 3.0
_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_SHOW_CURSOR = b"\x1b[?25h\n"  # a progress bar hides it


@contextlib.contextmanager
def promptly() -> Iterator[None]:
    """After a signal in this block, the process exits with status 128 + the signal's number."""
    received: list[int] = []

    def interrupt(number: int, frame: FrameType | None) -> None:
        if received:  # launchers repeat a signal, and the checkpoint is being saved
            return
        received.append(number)
        files = (caller.f_code.co_filename for caller, _ in traceback.walk_stack(frame))
        if any(file.startswith("<frozen importlib") for file in files):
            _halt(number)
        raise KeyboardInterrupt

    def dropped(lost: "sys.UnraisableHookArgs") -> None:
        if received:
            _halt(received[0])
        report(lost)

    reader, writer = socket.socketpair()
    writer.setblocking(False)
    threading.Thread(target=_watch, args=[reader], daemon=True).start()
    with contextlib.ExitStack() as undo:
        undo.enter_context(writer)
        undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno()))
        report, sys.unraisablehook = sys.unraisablehook, dropped
        undo.callback(setattr, sys, "unraisablehook", report)
        for number in _SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:  # as for a shell's background job
                undo.callback(signal.signal, number, signal.signal(number, interrupt))
        try:
            yield
        finally:
            if received:
                _halt(received[0])  # an orderly exit would wait for the other processes


def _watch(signals: socket.socket) -> None:
    with signals:
        while message := signals.recv(1):
            if message[0] in _SIGNALS:
                time.sleep(GRACE_SECONDS)
                _halt(message[0])


def _halt(number: int) -> NoReturn:
    discard_unfinished()
    if os.isatty(2):
        os.write(2, _SHOW_CURSOR)
    os._exit(128 + number)
