"""Converts engine outputs to response deltas for one API request, which may have several prompts and choices."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from trunkline.frontend.detokenizer import Completion, IncrementalDetokenizer
from trunkline.frontend.parsers.response_parser import ResponseSyntax
from trunkline.frontend.tokenizer.wrapper import TokenizerWrapper
from trunkline.protocol.cache_control import CacheReport
from trunkline.protocol.outputs import EngineOutput, Logprobs
from trunkline.protocol.request import Request


@dataclass
class PromptOutput:
    token_ids: Sequence[int]
    cache: CacheReport | None = None
    logprobs: list[Logprobs] | None = None


class OutputProcessor:
    """Choices are indexed in prompt order. The sequence ids of `requests` must be consecutive in the same order."""

    def __init__(
        self,
        requests: list[Request],
        tokenizer: TokenizerWrapper,
        cancel: Callable[[int], None],
        syntax: ResponseSyntax | None = None,
        *,
        continues_prompt: bool,
    ) -> None:
        self.prompts = [PromptOutput(request.prompt) for request in requests]
        self.choices_per_prompt = requests[0].params.n
        self.sequence_ids = range(requests[0].id, requests[-1].id + self.choices_per_prompt)
        self.generated_tokens = self.reasoning_tokens = 0
        self.accepted_draft_tokens = self.rejected_draft_tokens = 0
        self._cancel = cancel
        # A prompt's logprobs arrive with its first choice, and must be emitted before any of its other choices.
        self._awaiting_prompt_logprobs: dict[int, list[tuple[int, Completion]]] = {
            index: [] for index, request in enumerate(requests) if request.params.prompt_logprobs is not None
        }
        self._detokenizers = {
            sequence_id: IncrementalDetokenizer(
                tokenizer, requests[0].params, syntax, continues_prompt=continues_prompt
            )
            for sequence_id in self.sequence_ids
        }

    @property
    def is_finished(self) -> bool:
        return not self._detokenizers

    def process_output(self, output: EngineOutput) -> list[tuple[int, Completion]]:
        """Return the deltas that can be emitted after `output`, each paired with its choice index."""
        return self._process_sequence_outputs([output])

    def merge_outputs(self, outputs: list[EngineOutput]) -> list[tuple[int, Completion]]:
        """Like `process_output` for each of `outputs`, but with one delta per choice, which costs much less."""
        if len(self.sequence_ids) == 1 and outputs:
            return self._process_sequence_outputs(outputs)
        outputs_by_sequence: dict[int, list[EngineOutput]] = {}
        for output in outputs:
            outputs_by_sequence.setdefault(output.sequence_id, []).append(output)
        return [delta for group in outputs_by_sequence.values() for delta in self._process_sequence_outputs(group)]

    def _process_sequence_outputs(self, outputs: list[EngineOutput]) -> list[tuple[int, Completion]]:
        output = outputs[0]
        detokenizer = self._detokenizers.get(output.sequence_id)
        if detokenizer is None:
            # A stop string finished the choice, and the engine had not yet received the cancellation.
            return []
        delta = detokenizer.decode_output(output) if len(outputs) == 1 else detokenizer.decode_outputs(outputs)
        self.generated_tokens += len(delta.token_ids)
        for decoded in outputs[: len(delta.token_ids)]:
            self.accepted_draft_tokens += decoded.is_accepted_draft
            self.rejected_draft_tokens += decoded.rejected_draft_count
        if delta.finish_reason:
            self.reasoning_tokens += self._detokenizers.pop(output.sequence_id).reasoning_tokens
            if not outputs[-1].finish_reason:
                self._cancel(output.sequence_id)

        choice_index = output.sequence_id - self.sequence_ids.start
        prompt_index, index_in_prompt = divmod(choice_index, self.choices_per_prompt)
        if index_in_prompt == 0 and output.cache_report:
            # The other choices reuse the first choice's blocks, which does not count as a hit on a previous request.
            self.prompts[prompt_index].cache = output.cache_report
        if output.prompt_logprobs is not None:
            self.prompts[prompt_index].logprobs = output.prompt_logprobs
            return [(choice_index, delta), *self._awaiting_prompt_logprobs.pop(prompt_index)]
        if prompt_index in self._awaiting_prompt_logprobs:
            self._awaiting_prompt_logprobs[prompt_index].append((choice_index, delta))
            return []
        return [(choice_index, delta)]

    def close(self) -> None:
        """Cancel all unfinished sequences."""
        while self._detokenizers:
            self._cancel(self._detokenizers.popitem()[0])
