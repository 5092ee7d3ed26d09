"""Where requests wait, and when a batch of them may leave. One lock guards all of it."""

import queue
import threading
from collections.abc import Callable, Sequence

from vispipe.backends.limits import Limits
from vispipe.runtime.serving.lanes import Lane, Moved, Queue, RequestFuture, take
from vispipe.runtime.serving.regulars import Regulars
from vispipe.runtime.serving.wake_chain import WakeChain
from vispipe.runtime.shutdown import closed

_IDLE_SECONDS = 1  # then the thread ends, so that a pipeline that nobody closes can be collected
_MAX_PENDING = 2  # while the device works on one batch, the thread starts the next
_MIN_OVERLAPPED = 8  # for fewer requests, that would only delay the answers of the one before
# While a lone client runs its own requests, waking the thread for each would cost it a fifth more.
# So the thread then only looks at the queue this often.
_POLL_SECONDS = 0.005
_MAX_TURN_SECONDS = 0.003  # for which a lane gives way at a time; a small batch's round is shorter


class Queues:
    """The main queue, which gives batches of up to `size`, and the lanes beside it.

    `start_thread` gives the thread that calls `take_batch`, whenever there is work and no such
    thread. If requests `return_from_lanes`, a client that has gone to one will join a later batch.
    """

    def __init__(
        self,
        limits: Limits,
        size: int,
        lanes: Sequence[Lane],
        start_thread: Callable[[], threading.Thread],
        return_from_lanes: bool,
    ) -> None:
        self._limits = limits
        self._batch_size = size
        self._full_size = min(size, limits.max_queue)  # no batch can wait for more
        self._lanes = lanes
        self._start_thread = start_thread
        self._return_from_lanes = return_from_lanes
        self._main: Queue = {}
        self._returned: Queue = {}  # from the lanes; they are taken before the others
        self._aside = 0  # the requests that are in a lane, or run on their client's thread
        self._finishing = 0  # the batches that a second thread has been given and has not answered
        self.wake_chain = WakeChain()
        self._regulars = Regulars(limits.max_wait)
        self._lock = threading.RLock()  # a finaliser may close the pipeline within it
        self._arrival = threading.Condition(self._lock)
        self._not_full = threading.Condition(self._lock)
        self._lanes_turn = threading.Condition(self._lock)
        self._is_running = False  # whether the thread has a batch
        self._begun = 0  # batches
        self.thread: threading.Thread | None = None
        self._wake_at = 1  # the thread is woken only when this many wait
        self.clients = 1  # in the last batch that has begun
        self._diverted = 0  # the requests since then that no batch should wait for
        self.is_closed = False
        self._has_lone_client = False  # whether a client has lately run its own request
        self._is_polling = False

    @property
    def depth(self) -> int:
        """The requests that wait, in any queue."""
        return self._ready + sum(len(lane.queue) for lane in self._lanes)

    @property
    def _ready(self) -> int:
        return len(self._main) + len(self._returned)

    def put(
        self,
        future: RequestFuture,
        lane: Lane | None,
        timeout: float | None,
        may_exceed: Callable[[], bool],
    ) -> None:
        """Queue a request, in a lane or else in the main queue, once there is space."""
        with self._lock:
            count = self._ready + self._aside
            if count >= self._limits.max_queue and not may_exceed():
                if not self._not_full.wait_for(self._has_space, timeout):
                    raise queue.Full(f"{self._ready + self._aside} requests are waiting")
                count = self._ready + self._aside
            if self.is_closed:
                raise closed()
            if self.thread is None:
                self.thread = self._start_thread()
            if lane:
                future.enter(lane.queue)
                self._aside += 1
                self._diverted += not self._return_from_lanes
            else:
                future.enter(self._main)
            is_last_regular = self._regulars.answered and self._regulars.note_request(future)
            if is_last_regular and not self._ready:
                self._lanes_turn.notify_all()
            is_lone = self._is_polling and not count
            if not is_lone and self._has_come(1 if is_last_regular else self._wake_at):
                self._arrival.notify()

    def take_if_alone(self, future: RequestFuture) -> bool:
        """Set a request aside for its client to run, if it still waits and no other is about."""
        with self._lock:
            is_alone = self._ready + self._aside + self._finishing == self.clients == 1
            if not is_alone or future not in self._main or self._regulars.seconds_to_wait():
                return False
            if not take(self._main, 1):
                return False
            self._aside = 1
            self._has_lone_client = True
        return True

    def withdraw(self, future: RequestFuture) -> bool:
        """Take a request out of its queue. Return whether it was in one."""
        with self._lock:
            waits_in = future.queue
            if waits_in is None:
                return False
            del waits_in[future]
            future.queue = None
            if waits_in is self._main or waits_in is self._returned:
                self._not_full.notify()
            else:
                self.end_aside(1)
        return True

    def move(self, moves: list[tuple[RequestFuture, Moved]]) -> None:
        with self._lock:
            if self.thread is None:  # it has ended with a fault
                self.thread = self._start_thread()
            for future, (item, lane) in moves:
                future.item = item
                future.enter(lane.queue if lane else self._returned)
                self._aside += bool(lane)
            if self._returned and self._ready >= self._wake_at:
                self._arrival.notify()

    def close(self) -> bool:
        """Take no more requests. Return whether a thread is left to answer those that wait."""
        with self._lock:
            self.is_closed = True
            self._arrival.notify()
            self._not_full.notify_all()
            return self.thread is not None

    def take_batch(self, taken: list[RequestFuture], pending: int) -> bool:
        """Fill `taken` with the next batch, unless one in flight is due. False ends the thread."""
        size = self._batch_size
        with self._lock:
            # The last batch's clients are likely to return. A lone client waits for nobody.
            expected = min(self.clients, self._full_size)
            is_worth_overlap = self._ready >= max(expected, min(_MIN_OVERLAPPED, size))
            if pending and (pending >= _MAX_PENDING or not is_worth_overlap):
                return True
            while not taken:
                if self._finishing:
                    self._wait_for_finisher(expected)
                if not pending and not self._wait_for_clients(expected):
                    will_return = self._has_lone_client and not self.is_closed
                    if self._aside or self._finishing or will_return:
                        continue
                    self.thread = None
                    return False
                returned = take(self._returned, size)
                taken += take(self._main, size - len(returned)) + returned
                self._diverted = 0
                self._not_full.notify(size)
                if pending:
                    break
            self._is_running = True
        return True

    def take_all(self) -> list[RequestFuture]:
        """Return the requests that wait for the thread, which is ending with a fault."""
        with self._lock:
            self.thread = None
            self._is_running = False
            self._not_full.notify_all()
            return take(self._main, len(self._main)) + take(self._returned, len(self._returned))

    def note_begun(self, clients: int) -> None:
        """Note that a batch of the main queue is with the device, and leaves the GIL idle."""
        with self._lock:
            self.clients = clients or 1
            self._begun += 1
            self._lanes_turn.notify_all()

    def give_way(self) -> None:
        """Hold a lane's thread back while a few quick requests are about, until theirs has begun.

        Their batch would else take three times as long, since the two threads share the GIL.
        """
        with self._lock:
            begun = self._begun
            self._lanes_turn.wait_for(
                lambda: self._begun != begun or not self._has_few_clients(), _MAX_TURN_SECONDS
            )

    def note_answers(self, futures: list[RequestFuture]) -> None:
        """Note that a batch of the main queue is about to be answered."""
        with self._lock:
            # One client may use several threads in turn, and must not wait for itself.
            is_alone = len(futures) + self._ready + self._aside == 1
            self._regulars.note_answers([] if is_alone else futures)

    def count_finishing(self, change: int) -> None:
        with self._lock:
            self._finishing += change
            self._arrival.notify()

    def start_lane(self, lane: Lane) -> list[RequestFuture] | None:
        """Return a batch for one of a lane's idle threads, if it has both."""
        with self._lock:
            if not (lane.idle_threads and self._may_take(lane)):
                return None
            lane.idle_threads -= 1
            return self._take_aside(lane)

    def continue_lane(self, lane: Lane, done: int) -> list[RequestFuture] | None:
        """Return the next batch for a thread that has `done` some requests, or else let it idle."""
        with self._lock:
            self.end_aside(done)
            if not self._may_take(lane):
                lane.idle_threads += 1
                return None
            return self._take_aside(lane)

    def end_aside(self, count: int) -> None:
        with self._lock:
            self._aside -= count
            self._not_full.notify(count)
            if self.is_closed:
                self._arrival.notify()

    def _may_take(self, lane: Lane) -> bool:
        """What has returned holds its outputs, so the lanes pause once that fills a batch."""
        return bool(lane.queue) and len(self._returned) < self._batch_size

    def _take_aside(self, lane: Lane) -> list[RequestFuture]:
        count = len(lane.queue)
        futures = take(lane.queue, lane.size)
        self.end_aside(count - len(lane.queue) - len(futures))
        return futures

    def _has_space(self) -> bool:
        return self.is_closed or self._ready + self._aside < self._limits.max_queue

    def _has_few_clients(self) -> bool:
        """Return whether the main queue is at work, but not so loaded that only its rate counts."""
        is_at_work = self._is_running or self._ready > 0 or self._regulars.seconds_to_wait() > 0
        return is_at_work and self.clients < _MIN_OVERLAPPED

    def _has_come(self, count: int) -> bool:
        """Return whether so many requests have come, of which at least one waits for a batch."""
        ready = self._ready
        return ready > 0 and ready + self._diverted >= count

    def _wait_for_clients(self, expected: int) -> bool:
        """Wait for the requests of the next batch, for a while. Return whether there are any."""
        self._is_running = False
        if not self._has_few_clients():
            self._lanes_turn.notify_all()
        if expected > 1:
            self._wait_for_many(expected)
        if not self._wait_for_any():
            return False
        if seconds := self._regulars.seconds_to_wait():
            self._wake_at = self._full_size
            self._arrival.wait_for(self._awaits_no_regular, seconds)
        return True

    def _awaits_no_regular(self) -> bool:
        is_full = self._ready >= self._full_size
        return self.is_closed or is_full or not self._regulars.seconds_to_wait()

    def _wait_for_many(self, count: int) -> None:
        """Wait for so many requests, for `max_wait` and while clients are still being woken."""
        seconds = self._limits.max_wait
        self._wake_at = count
        # Those clients keep the interpreter busy, and a small batch would only delay them.
        while not self._arrival.wait_for(lambda: self.is_closed or self._has_come(count), seconds):
            if not (seconds and self.wake_chain.waking):
                return

    def _wait_for_finisher(self, count: int) -> None:
        """Wait until the finisher is idle, or has room and so many requests wait.

        A batch that is begun sooner would only wait, and later requests could not join it.
        """

        def may_begin() -> bool:
            has_room = self._finishing < _MAX_PENDING
            return not self._finishing or (has_room and self._ready >= count)

        self._wake_at = count
        self._arrival.wait_for(may_begin)

    def _wait_for_any(self) -> bool:
        """Wait for a request, for a while. Return whether there is one."""
        if not self._ready:
            self._is_polling = self._has_lone_client
            self._has_lone_client = False
            self._wake_at = 1
            if self._is_polling:
                self._arrival.wait(_POLL_SECONDS)
                self._is_polling = False
            self._arrival.wait_for(self._has_news, _IDLE_SECONDS)
        return bool(self._ready)

    def _has_news(self) -> bool:
        """Return whether the idle thread has something to do, which may be to end."""
        if self._ready or self._has_lone_client:
            return True
        return self.is_closed and not self._aside
