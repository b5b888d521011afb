"""A response as a stream of indexed content blocks, as the Responses, Messages and Interactions APIs require."""

from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from trunkline.frontend.detokenizer import Completion
from trunkline.server.http.serialization import EventTemplate
from trunkline.server.request_context import RequestContext


@dataclass
class OutputBlock:
    kind: Literal["text", "reasoning", "call"]
    index: int
    name: str = ""
    tool_call_id: str = ""
    text_chunks: list[str] = field(default_factory=list)
    delta_template: EventTemplate | None = None
    """The API's delta event for this block, which its serializer creates on first use."""

    @property
    def text(self) -> str:
        """The accumulated text. For a tool call, this is the arguments string as the model generated it."""
        return "".join(self.text_chunks)


class BlockEvent(NamedTuple):
    phase: Literal["open", "delta", "close"]
    block: OutputBlock
    text: str = ""


class BlockStream:
    """Converts output deltas to block events. A non-streaming response reads the same stream to its end."""

    def __init__(self, context: RequestContext) -> None:
        self.blocks: list[OutputBlock] = []
        self.last_delta = Completion()
        self._context = context

    @property
    def is_truncated(self) -> bool:
        return self.last_delta.finish_reason == "length"

    async def stream_events(self, *, is_streamed: bool = True) -> AsyncIterator[list[BlockEvent]]:
        async for batch in self._context.stream_deltas(is_streamed=is_streamed):
            yield [block_event for _, delta in batch for block_event in self._process_delta(delta)]

    async def read_to_end(self) -> None:
        async for _ in self.stream_events(is_streamed=False):
            pass

    def _process_delta(self, delta: Completion) -> list[BlockEvent]:
        self.last_delta, blocks, block_events = delta, self.blocks, []
        for kind, text, tool_call_id in delta.parts:
            if kind == "call" or (kind != "arguments" and (not blocks or blocks[-1].kind != kind)):
                block_events += [BlockEvent("close", block) for block in blocks[-1:]]
                blocks.append(OutputBlock(kind, len(blocks), text if kind == "call" else "", tool_call_id))
                block_events.append(BlockEvent("open", blocks[-1]))
            if kind != "call":
                blocks[-1].text_chunks.append(text)
                block_events.append(BlockEvent("delta", blocks[-1], text))
        if delta.finish_reason and blocks:
            block_events.append(BlockEvent("close", blocks[-1]))
        return block_events
