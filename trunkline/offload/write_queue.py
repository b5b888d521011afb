"""A tier's writer thread, on which the lease writes that clients wait for overtake background work."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Literal

Priority = Literal["background", "urgent", "barrier"]
"""An urgent job overtakes the background jobs queued since the last barrier. Other jobs run in submission order."""


class WriteQueue:
    def __init__(self, thread_name: str) -> None:
        self._executor = ThreadPoolExecutor(1, thread_name)
        self._lock = threading.Lock()
        self._jobs: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._urgent_index = 0

    def submit_job(self, job: Callable[[], Any], priority: Priority) -> Future[Any]:
        future: Future[Any] = Future()
        with self._lock:
            index = self._urgent_index if priority == "urgent" else len(self._jobs)
            self._jobs.insert(index, (job, future))
            if priority != "background":
                self._urgent_index = index + 1
        self._executor.submit(self._run_next_job)
        return future

    def _run_next_job(self) -> None:
        with self._lock:
            job, future = self._jobs.popleft()
            self._urgent_index = max(0, self._urgent_index - 1)
        try:
            result = job()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(result)
