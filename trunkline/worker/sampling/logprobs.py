"""Log-probabilities of the selected tokens and of the most likely tokens at each position."""

from dataclasses import dataclass

import torch
from torch import Tensor

from trunkline.protocol.outputs import Logprobs
from trunkline.worker.device_transfer import copy_to_host

# JSON cannot represent infinity. OpenAI reports this value for a token of negligible probability.
_MIN_LOGPROB = -9999.0


@dataclass(frozen=True)
class PendingLogprobs:
    """Logprobs whose asynchronous copy to the host may be incomplete."""

    tokens: Tensor
    """`[rows, 1 + top_count]`, with the selected token in column 0."""
    values: Tensor

    @classmethod
    def from_log_softmax(cls, log_softmax: Tensor, selected_tokens: Tensor, top_count: int) -> "PendingLogprobs":
        top_tokens = log_softmax.topk(min(top_count, log_softmax.shape[1])).indices
        tokens = torch.cat([selected_tokens.clamp(min=0).long()[:, None], top_tokens], dim=1)
        return cls(copy_to_host(tokens), copy_to_host(log_softmax.gather(1, tokens).clamp_(min=_MIN_LOGPROB)))

    def to_list(self) -> list[Logprobs]:
        top_records = torch.stack([self.tokens.int(), self.values.view(torch.int32)], dim=2)[:, 1:].numpy()
        rows = zip(self.tokens[:, 0].tolist(), self.values[:, 0].tolist(), top_records, strict=True)
        return [Logprobs(token, logprob, records.tobytes()) for token, logprob, records in rows]
