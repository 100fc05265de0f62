"""The errors that reach a user."""


def batch_place(index: int | None) -> str:
    return "" if index is None else f" (at index {index} of the batch)"


class StartupError(RuntimeError):
    """Start-up cannot go on. The message is one line that names the cause and the remedy."""


class RequestError(ValueError):
    """A request is at fault. `field` is the top-level field or sampling parameter to correct.

    A caller that knows better words may change `field` and `problem`, and raise the error again.
    """

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(field, problem)
        self.field = field
        self.problem = problem
        self.batch_index: int | None = None  # of the item at fault

    def __str__(self) -> str:
        return f"{self.field}: {self.problem}{batch_place(self.batch_index)}"


class ContextOverflowError(RequestError):
    """A prompt is too long, alone if `num_new_tokens` is 0, or else with that output. `limit` bounds their sum.

    Clients shorten their history or turn to another model when they find their API's words. These are SGLang's.
    """

    def __init__(self, field: str, num_prompt_tokens: int, num_new_tokens: int, limit: int) -> None:
        known_words = f"This model's maximum context length is {limit} tokens on this server."
        if num_new_tokens:
            problem = (
                f"Requested token count exceeds the model's maximum context length. {known_words} You requested a "
                f"total of {num_prompt_tokens + num_new_tokens} tokens: {num_prompt_tokens} tokens from the input "
                f"messages and {num_new_tokens} tokens for the completion."
            )
        else:
            problem = f"Input length ({num_prompt_tokens} tokens) exceeds the maximum allowed length ({limit} tokens). "
            problem += known_words
        super().__init__(field, problem)
        self.num_prompt_tokens = num_prompt_tokens
        self.num_new_tokens = num_new_tokens
        self.limit = limit


class KnownRefusalError(RequestError):
    """One that clients act on. They know it by `code`, or where their API has none by the exact message."""

    def __init__(self, field: str, problem: str, code: str | None = None) -> None:
        super().__init__(field, problem)
        self.code = code

    def __str__(self) -> str:
        return super().__str__() if self.code else self.problem


class ServingError(RuntimeError):
    """A request was not served, through no fault that the tokenizer process could have found in it."""

    def __init__(self, message: str, status_code: int = 503) -> None:
        super().__init__(message)
        self.status_code = status_code
