"""A decoder with Qwen3.5's multi-token prediction (MTP) head.

The head is one more attention layer, with its own KV. Its row `i` combines the final hidden state at position `i` with
the embedding of token `i + 1`, and predicts token `i + 2`. Its output can be its next input, to predict further.
"""

from dataclasses import replace

from torch import Tensor

from trunkline.kernels.kv_cache import KVCache
from trunkline.kernels.ops import ElementwiseFunction
from trunkline.models.buffer_specs import Buffer
from trunkline.models.decoder import Decoder
from trunkline.models.forward_batch import ForwardBatch, QueryHook


class MtpDecoder(Decoder):
    """`Buffer.MTP_HIDDEN_STATES` holds every row's output of the last `forward` or `run_head`."""

    def forward(self, batch: ForwardBatch, cache: KVCache, query_hook: QueryHook | None = None) -> None:
        super().forward(replace(batch, output_rows=None), cache, query_hook)
        residual, kept_states = self._get_hidden_views(len(batch.token_ids), Buffer.RESIDUAL, Buffer.MTP_HIDDEN_STATES)
        self.ops.fused_add_rms_norm(residual, None, self._weights.final_norm, self.config.norm_eps, kept_states)
        if batch.output_rows is not None:
            self._gather_final_states(batch)

    def run_head(self, batch: ForwardBatch, cache: KVCache) -> None:
        """Run the head on the kept hidden states. `batch.token_ids` holds the token after each row's position."""
        ops, head, eps, hidden_size = self.ops, self._weights.mtp_head, self.config.norm_eps, self.config.hidden_size
        assert head is not None
        context, layer, row_count = self._make_context(batch, cache), head.layer, len(batch.token_ids)
        residual, hidden_states, normed, kept_states = self._get_hidden_views(
            row_count, Buffer.RESIDUAL, Buffer.HIDDEN_STATES, Buffer.NORMED, Buffer.MTP_HIDDEN_STATES
        )
        fc_input = self._buffers.get_view(Buffer.MTP_INPUT, row_count, 2 * hidden_size)
        self._embed_tokens(batch.token_ids, self._weights.embedding, residual)
        inputs = ((residual, head.embedding_norm), (kept_states, head.hidden_norm))
        for (x, norm), half in zip(inputs, fc_input.split(hidden_size, 1), strict=True):
            ops.fused_add_rms_norm(x, None, norm, eps, hidden_states)
            self._copy_rows(hidden_states, half)
        ops.run_linear(fc_input, head.fc, residual)

        mixer_output = self._buffers.get_view(Buffer.ATTENTION_OUTPUT, row_count, layer.mixer.output_size)
        ops.fused_add_rms_norm(residual, None, layer.pre_mixer_norm, eps, normed)
        layer.mixer.forward(context, normed, mixer_output)
        ops.run_linear(mixer_output, layer.mixer.out_proj, hidden_states)
        self.collectives.all_reduce(hidden_states)
        ops.fused_add_rms_norm(residual, hidden_states, layer.pre_feed_forward_norm, eps, normed)
        layer.feed_forward.forward(context, residual, normed, hidden_states, self.collectives.all_reduce)
        ops.fused_add_rms_norm(residual, hidden_states, head.final_norm, eps, kept_states)

    def compute_head_logits(self, batch: ForwardBatch, out: Tensor) -> None:
        """Fill `out` with the logits of the head's `batch.output_rows`, and keep only those rows' hidden states."""
        gathered = self._gather_final_states(batch)
        self._copy_rows(gathered, *self._get_hidden_views(len(gathered), Buffer.MTP_HIDDEN_STATES))
        self.compute_logits(0, out)

    def _gather_final_states(self, batch: ForwardBatch) -> Tensor:
        [kept_states] = self._get_hidden_views(len(batch.token_ids), Buffer.MTP_HIDDEN_STATES)
        gathered = self._gather_output_rows(batch, Buffer.GATHERED_RESIDUAL, kept_states)
        self._copy_rows(gathered, self.final_hidden_states[: len(gathered)])
        return gathered

    def _copy_rows(self, x: Tensor, out: Tensor) -> None:
        self.ops.apply_elementwise(ElementwiseFunction.IDENTITY, x, self._one, None, out)
