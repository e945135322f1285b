"""What a protocol supplies to the pipeline. An instance serves one request, so it may keep state."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Generic, TypeVar

from backends.serving.generation import Generation
from backends.serving.language_model import ServedModel
from endpoints.generation.events import Block, BlockMarker, Event, Finished, collect_blocks
from endpoints.generation.outputs import ChoiceGroup, Delta
from endpoints.generation.parameters import ChatParameters, CompletionParameters
from endpoints.generation.request import GenerationRequest
from endpoints.generation.validation import unsupported
from endpoints.http.errors import ApiError
from endpoints.http.responses import PING, error_event

Parameters = TypeVar("Parameters", bound=ChatParameters | CompletionParameters)


class Protocol(ABC, Generic[Parameters]):
    """The general form, for replies with several choices or logprobs. Others extend `EventProtocol`."""

    kind: type[Parameters]
    id: str  # The reply's id, which the log uses too.
    may_recall = False  # A small body may refer to a long stored history, so it is parsed in a thread too.

    def to_request(self, body: dict[str, Any]) -> GenerationRequest:
        """Translates the decoded body. For a large one, this runs in a thread."""
        return GenerationRequest(body)

    def streams(self, parameters: Parameters, allows_streams: bool) -> bool:
        return parameters.stream and allows_streams

    def serving(self, parameters: Parameters) -> AbstractContextManager[object]:
        """Is entered before the wait for the model, and left when the generation ends in any way."""
        return nullcontext()

    @abstractmethod
    def start(
        self, parameters: Parameters, model: ServedModel, group: ChoiceGroup, generation: Generation
    ) -> bytes:
        """Is called once the request is submitted. Returns the events that open a stream."""

    @abstractmethod
    def encode_chunks(self, deltas: Iterable[Delta]) -> bytes: ...

    @abstractmethod
    def encode_final_chunks(self, group: ChoiceGroup) -> bytes: ...

    @abstractmethod
    def encode_response(self, group: ChoiceGroup) -> bytes: ...

    def keep_alive(self) -> bytes:
        """Returns what an idle stream sends. While a model loads, this is called before `start`."""
        return PING

    def encode_error(self, error: ApiError) -> bytes:
        """Returns the events that end a stream that has failed, possibly before `start`."""
        return error_event(error)

    def reports_in_stream(self, error: ApiError) -> bool:
        """Whether a stream opens just to report this error, which would otherwise set the HTTP status."""
        return False


class EventProtocol(Protocol[ChatParameters]):
    """A chat protocol whose reply is one series of events."""

    kind = ChatParameters

    @abstractmethod
    def encode_start(self, model_id: str, prompt_tokens: int) -> bytes:
        """Returns the events that open a stream. It is called for a whole reply too, which ignores them."""

    @abstractmethod
    def encode_events(self, events: Sequence[Event]) -> bytes:
        """Encodes the next events of a stream. The last call ends with `Finished`."""

    @abstractmethod
    def encode_whole(self, blocks: Sequence[Block], finished: Finished) -> bytes:
        """Returns the JSON body of a reply that is not streamed."""

    def serving(self, parameters: ChatParameters) -> AbstractContextManager[object]:
        if parameters.n != 1:
            raise unsupported("n", parameters.n, "This route gives one answer.")
        return nullcontext()

    def start(
        self, parameters: ChatParameters, model: ServedModel, group: ChoiceGroup, generation: Generation
    ) -> bytes:
        self._marker = BlockMarker()
        return self.encode_start(model.id, len(group.choices[0].prompt.ids))

    def encode_chunks(self, deltas: Iterable[Delta]) -> bytes:
        events = self._marker.mark(event for delta in deltas for event in delta.events)
        return self.encode_events(events) if events else b""

    def encode_final_chunks(self, group: ChoiceGroup) -> bytes:
        return self.encode_events(self._marker.mark([group.choices[0].finished()]))

    def encode_response(self, group: ChoiceGroup) -> bytes:
        blocks = collect_blocks(self._marker.mark(group.choices[0].take().events))
        return self.encode_whole(blocks, group.choices[0].finished())
