"""The methods of `Engine` for a trainer. Each takes the fields of the route of its name; see docs/training.md."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike, fspath
from typing import Any

from finback.entrypoints.manager_thread import ManagerThread
from finback.errors import RequestError, ServingError
from finback.messages.control import DEFAULT_GROUP
from finback.tokenizer.control import COMMANDS, PAYLOADS, UPDATES, Json, fail_update, read_command, run_command

Outcome = tuple[bool, str]  # whether it succeeded, and a message


class EngineControl:
    """As in SGLang, what concerns an update returns its outcome. The other methods raise if they fail."""

    def __init__(self, thread: ManagerThread) -> None:
        self._thread = thread
        self._manager = thread.manager

    def pause_generation(self, mode: str = "abort") -> None:
        self._require("pause_generation", mode=mode)

    def continue_generation(self) -> None:
        self._require("continue_generation")

    def release_memory_occupation(self, tags: Sequence[str] | None = None) -> None:
        self._require("release_memory_occupation", tags=tags)

    def resume_memory_occupation(self, tags: Sequence[str] | None = None) -> None:
        self._require("resume_memory_occupation", tags=tags)

    def get_weight_version(self) -> str:
        return self._manager.client.status.weight_version

    def update_weight_version(self, new_version: str, abort_all_requests: bool = True) -> None:
        self._require("update_weight_version", new_version=new_version, abort_all_requests=abort_all_requests)

    def weights_checker(self, action: str = "checksum", **fields: Any) -> Json:
        return self._call("weights_checker", action=action, **fields)

    def init_weights_update_group(
        self,
        master_address: str,
        master_port: int,
        rank_offset: int,
        world_size: int,
        group_name: str = DEFAULT_GROUP,
        backend: str = "nccl",
        pp_rank: int | None = None,
    ) -> Outcome:
        place = {"master_address": master_address, "master_port": master_port, "rank_offset": rank_offset}
        group = {"world_size": world_size, "group_name": group_name, "backend": backend}
        return self._try("init_weights_update_group", **place, **group, pp_rank=pp_rank)

    def destroy_weights_update_group(self, group_name: str = DEFAULT_GROUP) -> Outcome:
        return self._try("destroy_weights_update_group", group_name=group_name)

    def begin_weight_update(self, selector: str = "all") -> Outcome:
        """Only an update's own `selector` counts."""
        return self._try("begin_weight_update")

    def end_weight_update(self) -> Outcome:
        return self._try("end_weight_update")

    def update_weights_from_disk(
        self, model_path: str | PathLike[str], load_format: str | None = None, **fields: Any
    ) -> tuple[bool, str, int]:
        reply = self._call("update_weights_from_disk", model_path=fspath(model_path), load_format=load_format, **fields)
        return reply["success"], reply["message"], reply["num_paused_requests"]

    def update_weights_from_distributed(
        self,
        names: Sequence[str],
        dtypes: Sequence[Any],
        shapes: Sequence[Sequence[int]],
        group_name: str = DEFAULT_GROUP,
        **fields: Any,
    ) -> Outcome:
        with self._preparing("update_weights_from_distributed"):
            forms = {"dtypes": [str(dtype) for dtype in dtypes], "shapes": [list(shape) for shape in shapes]}
        return self._try("update_weights_from_distributed", names=list(names), **forms, group_name=group_name, **fields)

    def update_weights_from_tensor(
        self, named_tensors: Iterable[Any] | Mapping[str, Any], load_format: str | None = None, **fields: Any
    ) -> Outcome:
        """Takes names with tensors, or with `load_format="flattened_bucket"` each rank's payload."""
        with self._preparing("update_weights_from_tensor"):
            given = list(named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors)
            fields[PAYLOADS] = given if load_format else self._pack(given)
        return self._try("update_weights_from_tensor", load_format=load_format, **fields)

    def _pack(self, tensors: list[Any]) -> list[bytes]:
        """torch counts one reader for each handle of a GPU tensor."""
        from finback.messages.tensors import are_named_tensors, pack  # imports torch, which such a caller has

        if not are_named_tensors(tensors):
            raise RequestError("named_tensors", "must be pairs of a name and a tensor")
        num_readers = self._manager.config.num_ranks if any(tensor.is_cuda for _, tensor in tensors) else 1
        return [pack(tensors) for _ in range(num_readers)]

    @contextmanager
    def _preparing(self, route: str) -> Iterator[None]:
        """An update fails with any of its calls, also one that does not get as far as the ranks."""
        try:
            yield
        except Exception:
            if route in UPDATES:
                self._thread.run(fail_update(self._manager.client, COMMANDS[route])).result()
            raise

    def _call(self, route: str, **fields: Any) -> Json:
        with self._preparing(route):
            command = read_command(route, fields)
        return self._thread.run(run_command(self._manager.client, command)).result()

    def _try(self, route: str, **fields: Any) -> Outcome:
        reply = self._call(route, **fields)
        return reply["success"], reply["message"]

    def _require(self, route: str, **fields: Any) -> None:
        has_succeeded, message = self._try(route, **fields)
        if not has_succeeded:
            raise ServingError(message, 400)
