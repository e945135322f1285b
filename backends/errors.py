"""Why a model, or one request to it, could not be served."""

from loaders.errors import GpuloomError


class UnknownModelError(GpuloomError):
    """No model answers to the name."""


class WrongTaskError(GpuloomError):
    """The model that was named has another task than the request needs."""


class ModelUnavailableError(GpuloomError):
    """The model is known but cannot take requests now."""


class GenerationError(GpuloomError):
    """A request that was accepted could not be finished."""


class UnsatisfiableRequestError(GenerationError):
    """A request's own constraints allowed no next token, so sending it again will not help."""


class TooManyTokensError(GenerationError):
    """An encoder has read more tokens of one request than the request may have."""


class WorkerError(GpuloomError):
    """A worker failed, died or stalled. The message names the phase and the device."""


class QueueFullError(GpuloomError):
    """So many requests wait for the model that no more are taken."""


class RefusedChangeError(GpuloomError):
    """A load, an edit or a switch was not made, and what ran before still runs."""
