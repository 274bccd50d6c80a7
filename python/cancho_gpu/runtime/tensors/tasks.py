"""Asynchronous work: each device has one thread, which runs its tasks in order."""

from __future__ import annotations

import atexit
import os
import queue
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future

Stages = Callable[[], Iterator[None]]


class Task:
    """Work that yields between its stages. It fails or is cancelled with any that it is `after`."""

    def __init__(self, stages: Stages, after: Iterable[Task]) -> None:
        self.future: Future[None] = Future()
        self._work: tuple[Stages, list[Task]] | None = stages, list(after)
        self._lock = threading.Lock()
        self._is_cancelled = self._is_over = False

    def cancel(self) -> bool:
        """Cancels the task, or gives False if it has ended. A stage that has begun runs on."""
        with self._lock:
            if self._is_over:
                return self._is_cancelled
            self._is_cancelled = True
            waiting, self._work = self._work, None
        if waiting:
            del waiting
            self.future.cancel()
        return True

    def run(self) -> None:
        with self._lock:
            work, self._work = self._work, None
        if work is None:
            return
        failure = self._attempt(*work)
        del work  # so that its buffers are free before anyone is woken
        with self._lock:
            self._is_cancelled |= isinstance(failure, CancelledError)
            self._is_over = True
        if self._is_cancelled:
            self.future.cancel()
        elif failure:
            self.future.set_exception(failure)
        else:
            self.future.set_result(None)

    def _attempt(self, stages: Stages, after: list[Task]) -> BaseException | None:
        try:
            for earlier in after:
                if failure := earlier.future.exception():
                    return failure
            if not self._is_cancelled:
                for _ in stages():
                    if self._is_cancelled or _workers.is_ending:
                        return CancelledError()
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)
            return error
        finally:
            del stages, after  # a failure's traceback keeps this frame
        return None


class _Workers:
    """The devices' threads and their queues, which follow the process through `fork` and exit."""

    def __init__(self) -> None:
        self.is_ending = False
        self._has_ended = False
        self.forget()

    def forget(self) -> None:
        self._lock = threading.RLock()
        self._queues: dict[str, queue.Queue[Task]] = {}

    def put(self, device: str, task: Task) -> None:
        with self._lock:
            if self._has_ended:
                task.run()
                return
            if device not in self._queues:
                tasks: queue.Queue[Task] = queue.Queue()
                name = f"cancho-gpu {device}"
                threading.Thread(target=self._serve, args=[tasks], name=name, daemon=True).start()
                self._queues[device] = tasks
            self._queues[device].put(task)

    def _serve(self, tasks: queue.Queue[Task]) -> None:
        while True:
            task = tasks.get()
            if self.is_ending:
                task.cancel()
            task.run()
            del task
            tasks.task_done()

    def pause(self) -> None:
        """Returns once nothing is in flight, and holds back new tasks until `resume`."""
        self._lock.acquire()
        for tasks in self._queues.values():
            tasks.join()

    def resume(self) -> None:
        self._lock.release()

    def end(self) -> None:
        """Stops the threads, none of which may be in native code when Python ends.

        Later tasks run in their caller.
        """
        self.is_ending = True
        self.pause()
        self.is_ending, self._has_ended = False, True
        self.resume()


_workers = _Workers()
os.register_at_fork(
    before=_workers.pause, after_in_parent=_workers.resume, after_in_child=_workers.forget
)
atexit.register(_workers.end)


def submit(device: str, stages: Stages, after: Iterable[Task | None] = ()) -> Task:
    task = Task(stages, filter(None, dict.fromkeys(after)))
    _workers.put(device, task)
    return task
