"""`type: python`: a user's function, with the signature of TRL's reward functions."""

import asyncio
import importlib
import importlib.util
import inspect
import math
import re
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence, Set
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, suppress
from copy import deepcopy
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerState

from align.errors import RewardError
from reward_models.background import get_event_loop, submit_call
from reward_models.interface import RewardInput
from reward_models.messages import get_messages
from reward_models.specs import CALLABLE_PREFIX, PythonSpec

# How trl.rewards annotates `completions` in the functions that read only messages.
MESSAGES_ANNOTATION = re.compile(r"list\[list\[dict(\[[\w., ]*\])?\]\]")


@cache  # two objectives from one file share its globals, as they would after an import
def _import_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"_reward_{path.stem}", path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # so that the file can import sibling modules
    spec.loader.exec_module(module)
    return module


@cache
def _get_lock(object_id: int) -> AbstractContextManager[Any]:
    """A function that serves two objectives never runs on two threads at once."""
    return threading.RLock()


def _get_parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter] | None:
    options: dict[str, Any] = {}
    with suppress(ImportError):  # an annotation may name a type that only a type checker imports
        options["annotation_format"] = importlib.import_module("annotationlib").Format.FORWARDREF
    try:
        return inspect.signature(function, **options).parameters
    except TypeError, ValueError:  # an extension function may have no signature
        return None


def _is_async(function: Callable[..., Any]) -> bool:
    while isinstance(function, partial):
        function = function.func
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def _format_exception(error: BaseException) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    is_user_frame = frame.filename != __file__ and not frame.filename.startswith("<")
    location = f" ({frame.filename}, line {frame.lineno})" if is_user_frame else ""
    return f"{type(error).__name__}: {error}{location}"


def _load_function(spec: PythonSpec) -> Callable[..., Any]:
    name = spec.function_name
    module_name, _, function_name = name.rpartition(":")
    if spec.is_callable_missing:
        raise RewardError(
            f"the callable {function_name} was passed from Python, and a run saves only its name. "
            "Pass it again, as objectives={NAME: function} to align.train or align.evaluate, or "
            "set this objective's `function` to file.py:name."
        )
    try:
        if callable(spec.function):
            function = spec.function
        elif module_name.endswith(".py"):
            function = getattr(_import_file(Path(module_name)), function_name)
        else:
            function = getattr(importlib.import_module(module_name), function_name)
        if spec.arguments is not None:
            function = function(**spec.arguments)
    except (Exception, SystemExit) as error:
        raise RewardError(f"cannot load {name}: {_format_exception(error)}") from error
    if spec.arguments is not None and not callable(function):
        raise RewardError(
            f"{name} returned a {type(function).__name__}, not a reward function. "
            "`arguments` is only for a factory or a class: unset it."
        )
    return function


class PythonReward:
    def __init__(self, spec: PythonSpec, device: torch.device, dtype: torch.dtype) -> None:
        self.name = spec.function_name.removeprefix(CALLABLE_PREFIX)
        self.function = _load_function(spec)
        self.trainer_state = TrainerState(max_steps=1)  # a schedule may divide by max_steps
        self.logged_metrics: defaultdict[str, list[float]] = defaultdict(list)
        self.logged_columns: dict[str, list[Any]] = {}  # of the latest call
        self.parameters = _get_parameters(self.function)
        completions = (self.parameters or {}).get("completions")
        self.requires_messages = bool(
            completions and MESSAGES_ANNOTATION.fullmatch(str(completions.annotation))
        )
        self.is_async = _is_async(self.function)
        self.is_threaded = spec.threaded
        if self.is_async and self.is_threaded:
            raise RewardError(f"threaded has no effect, since {self.name} is async. Unset it.")
        self.lock = _get_lock(id(getattr(self.function, "__self__", self.function)))

    def _log_metric(self, name: str, value: float) -> None:
        self.logged_metrics[name].append(float(value))

    def _log_extra(self, column: str, values: Sequence[Any]) -> None:
        self.logged_columns.setdefault(column, []).extend(values)

    def prepare_inputs(
        self, inputs: Sequence[RewardInput]
    ) -> Future[Tensor] | Callable[[], Tensor]:
        """By default a synchronous function runs in compute_scores, on the caller's thread.

        As in TRL, it may then use signal.alarm, or a random generator that another one shares.
        """
        self.logged_columns.clear()
        call = partial(self.function, **self._make_arguments(inputs))
        if self.is_async:
            return self._submit_awaitable(call, len(inputs))
        if self.is_threaded:
            return submit_call(self._call_function, call, len(inputs))
        return partial(self._call_function, call, len(inputs))

    def compute_scores(self, prepared: Tensor | Callable[[], Tensor]) -> Tensor:
        return prepared if isinstance(prepared, Tensor) else prepared()

    def _make_arguments(self, inputs: Sequence[RewardInput]) -> dict[str, Any]:
        prompts: list[Any] = [item.prompt for item in inputs]
        completions: list[Any] = [item.completion for item in inputs]
        if inputs[0].is_conversational or self.requires_messages:
            # Copies, since a function may modify its arguments.
            prompts = [deepcopy(list(get_messages(item))) for item in inputs]
            completions = [[{"role": "assistant", "content": text}] for text in completions]
        arguments: dict[str, Any] = {
            **{name: [item.columns[name] for item in inputs] for name in inputs[0].columns},
            "prompts": prompts,
            "completions": completions,
            "completion_ids": [list(item.completion_ids) for item in inputs],
        }
        if self.parameters is None:
            return arguments
        arguments = {
            "trainer_state": self.trainer_state,
            "log_metric": self._log_metric,
            "log_extra": self._log_extra,
        } | arguments
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in self.parameters.values()):
            return arguments
        return {name: value for name, value in arguments.items() if name in self.parameters}

    @contextmanager
    def _wrap_errors(self) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:  # SystemExit would stop the event loop
            message = f"{self.name} raised {_format_exception(error)}"
            if isinstance(error, TypeError) and "string indices" in message:
                message += ". If it reads messages, give data.source_column conversations."
            raise RewardError(message) from error

    def _call_function(self, call: Callable[[], Any], completion_count: int) -> Tensor:
        with self.lock, self._wrap_errors():
            result = call()
            result = list(result) if isinstance(result, Iterator) else result
        if inspect.isawaitable(result):  # as from a lambda that calls an async function
            return self._submit_awaitable(lambda: result, completion_count).result()
        return self._convert_scores(result, completion_count)

    def _submit_awaitable(
        self, call: Callable[[], Awaitable[Any]], completion_count: int
    ) -> Future[Tensor]:
        async def await_scores() -> Tensor:
            with self._wrap_errors():
                result = await call()
                result = list(result) if isinstance(result, Iterator) else result
            return self._convert_scores(result, completion_count)

        return asyncio.run_coroutine_threadsafe(await_scores(), get_event_loop("python rewards"))

    def _convert_scores(self, result: Any, completion_count: int) -> Tensor:
        if callable(result):
            raise RewardError(
                f"{self.name} returned a function, so it is a factory. Set `arguments` to its "
                "keyword arguments, or to {}."
            )
        try:
            if isinstance(result, Mapping | Set | str):
                raise TypeError(f"it returned a {type(result).__name__}")
            scores = [math.nan if score is None else float(score) for score in result]
        except (TypeError, ValueError, OverflowError) as error:
            raise RewardError(f"{self.name} must return a list of numbers: {error}") from error
        if len(scores) != completion_count:
            raise RewardError(
                f"{self.name} returned {len(scores)} scores for {completion_count} completions. "
                "Return one for each, with None for a missing score."
            )
        return torch.tensor(scores, dtype=torch.float64)
