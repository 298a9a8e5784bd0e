"""Runs an engine in a child process, so that a crash or a hang is an outcome like any other."""

from __future__ import annotations

import contextlib
import io
import marshal
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import tempfile
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from samewise.capture.origins import call_model, is_installed, is_machinery, origin_of
from samewise.verifying.engines import NO_TELEMETRY
from samewise.verifying.outcomes import Arguments, Died, Outcome, Raised, buffers_of, observe, raised

_START = "import sys; sys.path[:] = sys.argv[2:]; from samewise.verifying.worker import serve; serve(int(sys.argv[1]))"
_SECONDS_TO_START = 300


@dataclass(frozen=True)
class Converted:
    fixed_axes: frozenset[tuple[int, int]]


@dataclass(frozen=True)
class _Unreadable:
    error: Raised


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Keeps the name of each function's file, which cloudpickle drops. TorchScript reads the source from there.

    What is TorchScript already refuses to be pickled, and goes as its own archive.
    """

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, types.CodeType):
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, torch.ScriptMethod):
            return getattr, (value.owner, value.name)
        if isinstance(value, torch.jit.ScriptModule | torch.ScriptModule | torch.ScriptFunction):
            return torch.jit.load, (io.BytesIO(value.save_to_buffer()),)  # type: ignore[union-attr, call-arg]
        return super().reducer_override(value)


def pack(value: object, with_code: bool = False) -> bytes:
    """`with_code` takes the user's own classes and functions along, so that their files need not be importable."""
    buffer = io.BytesIO()
    with _own_modules_by_value() if with_code else contextlib.nullcontext():
        torch.save(value, buffer, pickle_module=types.SimpleNamespace(Pickler=_Pickler, __name__="cloudpickle"))
    return buffer.getvalue()


def _unpack(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), weights_only=False)


@contextlib.contextmanager
def _own_modules_by_value() -> Iterator[None]:
    registered = cloudpickle.list_registry_pickle_by_value()
    libraries = tuple(f"{folder}{os.sep}" for folder in sys.path if any(Path(folder).glob("*.dist-info")))
    with contextlib.ExitStack() as undo:
        for name, module in list(sys.modules.items()):
            attributes = getattr(module, "__dict__", {})
            file = str(attributes.get("__file__"))
            is_library = is_installed(file) or is_machinery(file) or file.startswith(libraries)
            if (
                file.endswith(".py")
                and not is_library
                and attributes.get("__name__") == name
                and name not in registered
            ):
                cloudpickle.register_pickle_by_value(module)
                undo.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


class Worker:
    """Holds one converted model at a time. After a crash, the next call starts a process and converts it again."""

    def __init__(self, engine: Callable[..., Any], example: Callable[[], Arguments], timeout: float) -> None:
        self._engine, self._example, self._timeout = engine, example, timeout
        self._process: subprocess.Popen[bytes] | None = None
        self.with_code = True

    def convert(self, model: Callable[..., Any]) -> Converted | Raised | Died:
        self._model = model
        try:
            request = pack((self._engine, model, self._example()), self.with_code)
        except Exception as error:
            answer: Any = _Unreadable(raised(error))
        else:
            answer = self._ask(request)
        if not isinstance(answer, _Unreadable):
            return answer  # type: ignore[no-any-return]
        if not self.with_code:
            raise TypeError(f"the model or the engine cannot be copied to a child process: {answer.error}")
        self.with_code = False
        return self.convert(model)

    def call(self, arguments: Arguments) -> Outcome:
        if self._process is None and not isinstance(again := self.convert(self._model), Converted):
            return again
        answer = self._ask(pack(arguments, self.with_code))
        if isinstance(answer, _Unreadable):
            raise TypeError(f"the arguments cannot be copied to a child process: {answer.error}")
        return answer  # type: ignore[no-any-return]

    def close(self) -> None:
        if self._process is not None:
            # The group, since an engine may have compilers running.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._connection.close()
            self._log.close()
            self._process = None

    def _start(self) -> subprocess.Popen[bytes]:
        self._connection, theirs = multiprocessing.Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            self._process = process = subprocess.Popen(
                [sys.executable, "-c", _START, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env={**os.environ, **NO_TELEMETRY},
                start_new_session=True,
            )
        with contextlib.suppress(EOFError, OSError):
            self._connection.send((torch.get_num_threads(), str(torch.get_default_dtype())))
            if self._connection.poll(_SECONDS_TO_START) and self._connection.recv():
                return process
        self._log.seek(0)
        raise RuntimeError(f"the child process did not start:\n{self._log.read()[-2000:].decode(errors='replace')}")

    def _ask(self, request: bytes) -> Any:
        process = self._process or self._start()
        try:
            self._connection.send_bytes(request)
            if self._connection.poll(min(self._timeout, 1e6)):
                return _unpack(self._connection.recv_bytes())
            how = f"hangs: it gave no answer in {self._timeout:g} s"
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
            status = process.returncode or 0
            names = {-each.value: each.name for each in signal.Signals}
            how = f"is killed by {names[status]}" if status in names else f"ends the process with status {status}"
        self.close()
        return Died(how)


def serve(descriptor: int) -> None:
    """The child's side. A request is (engine, model, example) to convert, or (args, kwargs) to call."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    connection, session = Connection(descriptor), _Session()
    threads, dtype = connection.recv()
    torch.set_num_threads(threads)
    torch.set_default_dtype(getattr(torch, dtype.removeprefix("torch.")))
    connection.send(True)
    with contextlib.suppress(EOFError), torch.no_grad():
        while True:
            connection.send_bytes(pack(session.answer(connection.recv_bytes())))


class _Session:
    def answer(self, data: bytes) -> object:
        try:
            request = _unpack(data)
        except Exception as error:
            return _Unreadable(raised(error))
        try:
            return self._convert(*request) if len(request) == 3 else self._call(request)
        except Exception as error:
            cause: BaseException = error
            while cause.__cause__ is not None:
                cause = cause.__cause__
            return raised(error, origin_of(cause))

    def _convert(self, engine: Callable[..., Any], model: Callable[..., Any], example: Arguments) -> Converted:
        self._model, self._initial = model, {name: x.clone() for name, x in buffers_of(model).items()}
        self._function = call_model(engine, (model, example[0]), {"example_kwargs": example[1]} if example[1] else {})
        if not callable(self._function):
            raise TypeError(f"an engine must return a callable, not {type(self._function).__name__}")
        return Converted(frozenset(map(tuple, getattr(self._function, "fixed_axes", ()))))

    def _call(self, arguments: Arguments) -> Outcome:
        # Eager starts each call from the model's first state, so the engine must too.
        buffers = buffers_of(self._model)
        for name, buffer in buffers.items():
            if name in self._initial and not torch.equal(buffer, self._initial[name]):
                buffer.copy_(self._initial[name])
        return observe(self._function, arguments, buffers)
