"""Collects the results of a call, with a progress bar."""

from tqdm.auto import tqdm

from trunkline.api.results import Delta, Result

_DELAY_SECONDS = 2


class ResultCollector:
    def __init__(self, prompt_count: int, progress: bool | None) -> None:
        """If `progress` is `None`, the bar appears only on a terminal, and only if the call takes a while."""
        self._results: dict[int, Result] = {}
        self._prompt_tokens = self._cached_tokens = self._output_tokens = 0
        self._bar = tqdm(
            total=prompt_count,
            unit="prompt",
            disable=None if progress is None else not progress,
            delay=_DELAY_SECONDS if progress is None else 0,
        )

    def add_delta(self, delta: Delta) -> None:
        if result := delta.result:
            self._results[delta.prompt_index] = result
            self._prompt_tokens += len(result.prompt_token_ids)
            self._cached_tokens += result.cached_tokens
            self._output_tokens += sum(len(choice.token_ids) for choice in result.choices)
            summary = (
                f"{self._cached_tokens / self._prompt_tokens:.0%} cached, {self._output_tokens:,} tokens generated"
            )
            self._bar.set_postfix_str(summary, refresh=False)
            self._bar.update()

    def get_results(self) -> list[Result]:
        return [self._results[index] for index in range(len(self._results))]

    def close(self) -> None:
        self._bar.close()
