"""Messages between the tokenizer process and the scheduler."""

from array import array
from collections.abc import Iterable
from typing import Any, Literal

from msgspec import Struct

from finback.messages.control import Control, Status

ID_BYTES = 4


class Sampling(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Validated sampling parameters. Stop strings stay in the tokenizer process."""

    max_new_tokens: int = 128  # 0 only scores the prompt
    min_new_tokens: int = 0  # `stop_token_ids` cannot be sampled until this many tokens are out
    temperature: float = 1.0  # exactly 0 for greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 for the whole vocabulary
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    stop_token_ids: tuple[int, ...] = ()  # with the model's EOS ids, unless `ignore_eos`
    seed: int = 0  # int64. A draw depends on this and the token's position alone
    grammar: str = ""  # in llguidance's format; a `Compile` of it has been answered
    thought_end_id: int | None = None  # forced after `max_thinking_tokens`, unless it is in the output by then
    max_thinking_tokens: int = 0


class Extras(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a trainer wants with each output token's logprobs."""

    experts_from: int | None = None  # the experts of this position, at most the prompt's length, and of later ones
    entries: bool = False  # the indexers' selections at every position
    kept_ids: bool = False  # the tokens that passed top-k, top-p and min-p
    renormalizes: bool = False  # the token's logprob is that among them


class LogprobParams(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Which logprobs a request wants. It always gets those of its output tokens."""

    prompt_from: int | None = None  # also those of the prompt tokens at this position (1 or more) and later
    num_top: int = 0
    token_ids: tuple[int, ...] = ()  # and those of these ids, at each position that gets any
    extras: Extras | None = None
    is_reported: bool = True  # otherwise they only carry the `extras`


class Logprobs(Struct, frozen=True, array_like=True, omit_defaults=True):
    """The logprobs at one position."""

    logprob: float  # of the token that stands there
    top_ids: list[int]
    top_logprobs: list[float]
    token_ids_logprobs: list[float]  # of `LogprobParams.token_ids`
    # An output token's `Extras`, as int32 arrays. The choices are those of the position that it was drawn after, and
    # the first token has the prompt's earlier ones too.
    experts: bytes = b""
    entries: bytes = b""
    kept_ids: bytes = b""
    kept_logprob: float = 0.0


class ExtraKey(Struct, frozen=True, array_like=True):
    """What the prompt's positions `start:stop` hold beyond their ids. Only prompts that agree in it share their KV."""

    start: int
    stop: int
    digest: bytes


class Image(Struct, frozen=True, array_like=True):
    """An image, whose span is the prompt's positions `start:stop`."""

    start: int
    stop: int
    digest: bytes  # of its size, its pixels and the request's cache salt
    width: int
    height: int
    pixels: bytes  # its canvas in RGB, row by row

    @property
    def key(self) -> ExtraKey:
        return ExtraKey(self.start, self.stop, self.digest)


class Room(Struct, frozen=True, array_like=True):
    """Where a sequence's prefill half and decode half meet: at a prefill server's bootstrap port."""

    host: str
    port: int
    number: int
    sequence: int  # among those of its request, which may share a number


class Generate(Struct, frozen=True, tag=True):
    """Starts a request. Exactly one `Output` with a `finish` will answer it."""

    key: int  # unique for the life of the server
    input_ids: bytes  # from `pack_ids`. A list would take nine times the memory, and slow the garbage collector
    sampling: Sampling
    logprob_params: LogprobParams | None = None
    cache_salt: str = ""
    dp_rank: int | None = None  # the attention group that must serve it
    routing_key: str = ""  # only counted
    extra_keys: tuple[ExtraKey, ...] = ()  # in order of position
    page_hashes: bytes = b""  # from `hash_pages`. The scheduler computes those that are missing
    images: tuple[Image, ...] = ()  # in order of position. `extra_keys` has the key of each
    room: Room | None = None  # if this server runs only one half of it
    priority: int | None = None  # only with `--enable-priority-scheduling`

    @property
    def num_prompt_tokens(self) -> int:
        return len(self.input_ids) // ID_BYTES

    @property
    def num_image_tokens(self) -> int:
        return sum(image.stop - image.start for image in self.images)

    @property
    def num_pixel_bytes(self) -> int:
        return sum(len(image.pixels) for image in self.images)

    def prompt_ids(self) -> list[int]:
        return memoryview(self.input_ids).cast("i").tolist()


def pack_ids(token_ids: Iterable[int]) -> bytes:
    return array("i", token_ids).tobytes()


class Abort(Struct, frozen=True, tag=True):
    """Ends requests with an `abort` finish. Keys that have already ended are passed over."""

    keys: list[int]


class FlushCache(Struct, frozen=True, tag=True):
    """Answered with `{"flushed": bool}`: false while a request waits or runs."""

    key: int


class GetState(Struct, frozen=True, tag=True):
    """Answered with `internal_states` (an entry for each attention group), `state_age_seconds` and `scheduler`."""

    key: int
    waits: bool = True  # for the workers. If not, their figures are the last that they gave; one call must have waited


class GetProgress(Struct, frozen=True, tag=True):
    """Answered at once, with each attention group's `num_requests` and the `num_steps` that it has finished for any."""

    key: int


class Compile(Struct, frozen=True, tag=True):
    """Has each group's lead worker compile a grammar. Answered with `{"problem": str}`, which is empty if all could."""

    key: int
    grammar: str


class StartProfile(Struct, frozen=True, tag=True):
    """Goes to every rank. Answered with `{"ranks": [{"problem": str}, ...]}`."""

    key: int
    folder: str
    name: str  # a trace's file name begins with it
    num_steps: int  # after which the trace is written unasked
    with_stack: bool
    record_shapes: bool


class StopProfile(Struct, frozen=True, tag=True):
    """Likewise. A rank with no problem also gives its trace's `path`."""

    key: int


class Ready(Struct, frozen=True, tag=True):
    """The limits of each attention group."""

    max_total_num_tokens: int
    max_request_tokens: int  # prompt plus output: the context length, capped by the pool
    max_running_requests: int


class Failed(Struct, frozen=True, tag=True):
    """The sender is about to exit."""

    message: str


class Finish(Struct, frozen=True):
    kind: Literal["stop", "length", "abort"]
    message: str = ""  # why it was aborted
    status_code: int | None = None  # set when the abort is a refusal: 400, or 503 for a full queue


class Output(Struct, frozen=True, array_like=True, tag=0):
    """What is new for one request."""

    key: int
    token_ids: list[int]  # a stop token is included
    cached_tokens: int
    num_retractions: int
    output_logprobs: list[Logprobs] | None = None  # one for each of `token_ids`
    prompt_logprobs: list[Logprobs] | None = None  # all of them, once, in the request's first output
    finish: Finish | None = None
    dp_rank: int = 0
    num_accepted: int | None = None  # if a verify step gave `token_ids`: how many of them, from the first, were drafts
    queue_seconds: float | None = None  # until its first admission, if it has had one


class Decoded(Struct, frozen=True, array_like=True, tag=1):
    """Tokens that bring no other news, by column. An `Output` has come before each."""

    keys: bytes  # int64
    token_ids: bytes  # int32
    run_lengths: bytes = b""  # int32, from a verify step: each key's accepted drafts, plus 1. Otherwise it has one

    def columns(self) -> tuple[list[int], list[int], list[int]]:
        """The three fields as lists."""
        return (
            array("q", self.keys).tolist(),
            array("i", self.token_ids).tolist(),
            array("i", self.run_lengths).tolist(),
        )


class Refused(Struct, frozen=True, tag=True):
    """One half of a request was refused before it was queued. The other ends with `finish`, and need not wait."""

    rooms: list[Room]  # each stands for all the sequences with its number
    finish: Finish


class Outputs(Struct, frozen=True, tag=True):
    items: list[Output | Decoded]


class Reply(Struct, frozen=True, tag=True):
    key: int
    value: dict[str, Any]


Query = FlushCache | GetState | StartProfile | StopProfile
ToScheduler = Generate | Abort | Refused | GetProgress | Compile | Control | Query
ToTokenizer = Ready | Failed | Outputs | Reply | Status
