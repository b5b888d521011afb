"""Errors whose message is meant for the operator or the client."""


class TrunklineError(Exception):
    """The base class of every error that Trunkline raises deliberately."""

    def __reduce__(self) -> tuple[object, ...]:
        # Errors are pickled between processes, and most subclasses' constructors do not take the message.
        return type(self).__new__, (type(self), *self.args), vars(self)


class StartupError(TrunklineError):
    """The engine or server cannot start with this model or these options."""


class GenerationError(TrunklineError):
    """A valid request failed while it ran."""


class InvalidRequestError(TrunklineError, ValueError):
    """The request has an invalid value in `field`."""

    prompt_index: int | None = None
    """In a call of the Python API, the index of the prompt or conversation that is invalid."""

    def __init__(self, field: str, detail: str) -> None:
        super().__init__(f"{field}: {detail}")
        self.field, self.detail = field, detail


class PromptTooLongError(InvalidRequestError):
    def __init__(self, field: str, token_count: int, max_model_len: int, *, estimated: bool = False) -> None:
        # Clients detect a context overflow by the phrase "maximum context length is".
        super().__init__(
            field,
            f"This model's maximum context length is {max_model_len} tokens, including the response, "
            f"but the prompt has {'at least ' if estimated else ''}{token_count} tokens.",
        )
        self.token_count, self.max_model_len = token_count, max_model_len


class UnknownModelError(InvalidRequestError):
    """A request names a model that this server does not serve."""


class NotFoundError(InvalidRequestError):
    """A request names a resource that does not exist or that belongs to another tenant."""


class ForbiddenError(TrunklineError):
    """The caller's API key does not permit this operation."""


class OverloadedError(TrunklineError):
    """The request queue is full. The request can be retried later."""


class EngineStoppedError(TrunklineError):
    """The engine process has exited. The request can be retried."""
