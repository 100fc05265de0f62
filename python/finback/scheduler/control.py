"""Pauses, weight updates and released memory: when steps may run, and what becomes of requests meanwhile.

Commands run one at a time. Each is a generator, which yields None to wait for the scheduler's next turn, or a command
for all ranks, whose answers it is sent.
"""

import logging
from collections import deque
from collections.abc import Generator
from typing import Any, TypeVar

from msgspec.structs import replace

from finback.config import Config
from finback.messages import control
from finback.messages.control import TAGS, Command, Control, Status
from finback.messages.requests import Finish, Generate, Reply
from finback.scheduler.core import Scheduler
from finback.scheduler.group import ABORTED

logger = logging.getLogger(__name__)

Answer = dict[str, Any]
Result = TypeVar("Result")
Task = Generator[Command | None, list[Answer], Result]


class Controller:
    def __init__(self, config: Config, scheduler: Scheduler) -> None:
        self.status = Status(config.weight_version)  # as last announced
        self._config, self._scheduler = config, scheduler
        self._version = config.weight_version
        self._commands: deque[Control] = deque()  # the first is running
        self._task: Task[Answer] | None = None
        self._answers: list[Answer] | None = []  # None while the ranks owe them
        self._held: dict[int, Generate] = {}  # the requests that came while none could start, by key

        self._is_paused = self._is_in_update = False  # the latter between the begin and end calls
        self._is_draining = self._is_exclusive = False  # for the running command: no request starts, and no step
        self._released: set[str] = set()
        self._has_changed = False  # whether the ranks have yet to say that the weights are whole
        self._problem = ""  # why they are not

    @property
    def is_stopped(self) -> bool:
        return self._is_exclusive or self._is_paused or self._is_in_update or bool(self._released or self._problem)

    @property
    def awaits_ranks(self) -> bool:
        return self._answers is None

    def submit(self, request: Generate) -> None:
        if self._is_draining or self.is_stopped:
            self._held[request.key] = request
            if not self._commands:
                self._refuse_held()
        else:
            self._scheduler.submit(request)

    def abort(self, keys: list[int], finish: Finish = ABORTED) -> None:
        for key in keys:
            if key in self._held:
                self._scheduler.refuse(self._held.pop(key), finish)
        self._scheduler.abort(keys, finish)

    def accept(self, message: Control) -> None:
        self._commands.append(message)

    def take_answers(self, answers: list[Answer]) -> None:
        """Every rank's, in order."""
        self._answers = answers

    def advance(self) -> list[Status | Reply | Control]:
        """What to send after this turn's outputs: a `Control` to the ranks, the rest to the tokenizer processes."""
        messages: list[Status | Reply | Control] = []
        while self._commands and self._answers is not None:
            key, reply = self._commands[0].key, None
            try:
                if self._task is None:
                    self._task = self._run(self._commands[0].command)
                    question = next(self._task)
                else:
                    question = self._task.send(self._answers)
            except StopIteration as end:
                self._task, question, reply = None, None, Reply(key, end.value)
                self._commands.popleft()
            if (status := Status(self._version, self.is_stopped)) != self.status:
                self.status = status
                messages.append(status)
            if reply:
                messages.append(reply)
            elif question:
                self._answers = None
                messages.append(Control(key, question))
            else:
                break
        return messages

    def _run(self, command: Command) -> Task[Answer]:
        answer = yield from self._carry_out(command)
        if self._has_changed and not (self._is_paused or self._is_in_update or self._released):
            yield from self._check_weights_are_whole()
        self._is_draining = self._is_exclusive = False
        self._refuse_held()
        if self._problem and not self._is_paused:
            self._scheduler.abort_all(Finish("abort", self._refusal(), 503))
        if not self.is_stopped:
            held, self._held = self._held, {}
            for request in held.values():
                self._scheduler.submit(request)
        return answer

    def _carry_out(self, command: Command) -> Task[Answer]:
        match command:
            case control.Pause(mode=mode):
                self._is_paused = True
                if mode == "abort":
                    self._abort_all()
                yield from self._stop(retracts=mode != "in_place")
            case control.Continue():
                self._is_paused = False
            case control.SetVersion():
                if command.abort_all_requests:
                    self._abort_all()
                self._version = command.new_version
            case control.Release() | control.Resume():
                return (yield from self._move_memory(command))
            case control.BeginUpdate():
                yield from self._take_over()
                is_repeated, self._is_in_update = self._is_in_update, True
                if is_repeated:  # the earlier update has died
                    return (yield from self._ask(command))
            case control.EndUpdate():
                if not self._is_in_update:
                    return {"problem": "no weight update has begun"}
                self._is_exclusive, self._is_in_update = True, False
                yield from self._check_weights_are_whole()
                return {"problem": self._problem}
            case control.Update():
                answer = yield from self._change(command, aborts=command.abort_all_requests)
                if command.weight_version and not answer["problem"]:
                    self._version = command.weight_version
                return answer
            case control.CheckWeights(action="reset_tensors"):
                return (yield from self._change(command))
            case _:
                return (yield from self._ask(command))
        return {"problem": ""}

    def _move_memory(self, command: control.Release | control.Resume) -> Task[Answer]:
        """A rank passes over the tags that are as asked already, so a call that has failed can be made again."""
        if not self._config.enable_memory_saver:
            return {"problem": "releasing memory needs a server that was started with --enable-memory-saver"}
        if isinstance(command, control.Release):
            answer = yield from self._change(command)
            self._released.update(command.tags or TAGS)
            return answer
        answer = yield from self._ask(command)
        if not answer["problem"] and self._released:
            self._is_exclusive = True
            self._released.difference_update(command.tags or TAGS)
        return answer

    def _change(self, command: Command, *, aborts: bool = False) -> Task[Answer]:
        """Has the ranks do something after which no cached page is valid."""
        if aborts:
            self._abort_all()
        yield from self._take_over()
        self._has_changed = True
        answer = yield from self._ask(command)
        is_flushed = self._scheduler.flush_cache(may_wait=True)
        assert is_flushed
        return answer | {"num_paused_requests": sum(self._scheduler.progress()["num_requests"])}

    def _take_over(self) -> Task[None]:
        """Requests that are under way finish first, unless they are stopped."""
        self._is_draining = True
        while self._scheduler.has_requests and not self.is_stopped:
            yield None
        yield from self._stop(retracts=True)

    def _stop(self, *, retracts: bool) -> Task[None]:
        self._is_exclusive = True
        while not self._scheduler.is_at_rest:
            yield None
        if retracts:
            self._scheduler.retract_all()

    def _ask(self, command: Command) -> Task[Answer]:
        answers = yield command
        if identity := self._scheduler.identity:
            self._scheduler.identity = replace(identity, weights=answers[0]["weights_digest"])
        problem = next((answer["problem"] for answer in answers if answer["problem"]), "")
        return {"problem": problem, "ranks": answers}

    def _check_weights_are_whole(self) -> Task[None]:
        self._is_exclusive = True
        self._problem = (yield from self._ask(control.EndUpdate()))["problem"]
        self._has_changed = bool(self._problem)
        if self._problem:
            logger.warning("Not generating: %s", self._problem)

    def _abort_all(self) -> None:
        self.abort(list(self._held))
        self._scheduler.abort_all(ABORTED)

    def _refusal(self) -> str:
        if self._released:
            return f"The server has released its memory ({', '.join(sorted(self._released))})."
        if self._is_in_update:
            return "A weight update has begun, and has not ended."
        return self._problem and f"The server does not generate, since {self._problem}."

    def _refuse_held(self) -> None:
        """Requests wait out a pause or one command, but nothing that may last for good."""
        if not self._is_paused and (reason := self._refusal()):
            while self._held:
                self._scheduler.refuse(self._held.popitem()[1], Finish("abort", reason, 503))
