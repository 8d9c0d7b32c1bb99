"""Turning SIGTERM and Ctrl-C into a stop after a saved step, the same step on every host."""

import signal
import threading
from types import FrameType
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Int

from hst_jax.sharding import batch_sharding, replicated


class Interrupts:
    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._largest = jax.jit(jnp.max, out_shardings=replicated(mesh))
        self._received = 0
        self._handlers: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._handlers[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        if self._received and failure is None:  # it came during the last step or save
            raise stop_for(self._received)

    def poll(self) -> Int[Array, ""]:
        """The signal that any host has received, or 0. It is computed without blocking."""
        flags = np.full(len(self._mesh.local_devices), self._received, np.int32)
        return self._largest(
            jax.make_array_from_process_local_data(batch_sharding(self._mesh), flags)
        )

    def _note(self, number: int, _: FrameType | None) -> None:
        if number == self._received == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait for the save
        self._received = number


def stop_for(number: int) -> BaseException:
    """What the signal would have caused, had it not waited for the save."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
