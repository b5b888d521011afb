"""Withholds a sequence's outputs until its lease writes have finished. The sequence keeps generating meanwhile."""

from collections.abc import Collection

from trunkline.protocol.outputs import EngineOutput


class OutputBuffer:
    def __init__(self, pending_grants: Collection[int], pending_renewals: Collection[int]) -> None:
        """Both arguments are live sets of sequence ids.

        A grant is reported in the first output, so it delays all outputs. A renewal delays only the last one.
        """
        self._pending_grants, self._pending_renewals = pending_grants, pending_renewals
        self._outputs: dict[int, list[EngineOutput]] = {}

    def __bool__(self) -> bool:
        return bool(self._outputs)

    def filter_outputs(self, outputs: list[EngineOutput]) -> list[EngineOutput]:
        """Buffer those of `outputs` that must wait, and return the others."""
        if not (self._outputs or self._pending_grants or self._pending_renewals):
            return outputs
        ready = []
        for output in outputs:
            if output.sequence_id in self._outputs or self._is_blocked(output):
                self._outputs.setdefault(output.sequence_id, []).append(output)
            else:
                ready.append(output)
        return ready

    def pop_ready_outputs(self) -> list[EngineOutput]:
        ready_ids = [sequence_id for sequence_id, outputs in self._outputs.items() if not self._is_blocked(outputs[-1])]
        return [output for sequence_id in ready_ids for output in self._outputs.pop(sequence_id)]

    def discard_outputs(self, sequence_id: int) -> None:
        self._outputs.pop(sequence_id, None)

    def _is_blocked(self, output: EngineOutput) -> bool:
        is_last = output.finish_reason is not None
        return output.sequence_id in self._pending_grants or (is_last and output.sequence_id in self._pending_renewals)
