"""Which replica serves which request. Host code, with no JAX."""

import itertools
import math
from collections import deque

from gzero_jax.policy import Request


class Router:
    """A router that gives each request to the least busy replica, but no more than it needs to keep its slots full.

    Every host routes alike, and so knows each request by the same id.
    """

    def __init__(self, replicas: int, total_slots: int, own_index: int, own_queue: deque[Request]) -> None:
        self._own_index = own_index
        self._own_queue = own_queue
        self._capacity = math.inf if replicas == 1 else 2 * total_slots // replicas
        self._loads = [0] * replicas
        self._routed: dict[int, tuple[Request, int]] = {}
        self._ids = itertools.count()
        self._own_ids: dict[Request, deque[int]] = {}

    @property
    def in_flight(self) -> int:
        return len(self._routed)

    def route(self, queue: deque[Request]) -> None:
        """Takes requests from the queue for as long as a replica has room."""
        while queue and min(self._loads) < self._capacity:
            request_id = next(self._ids)
            request = queue.popleft()
            replica = self._loads.index(min(self._loads))
            self._routed[request_id] = request, replica
            self._loads[replica] += 1
            if replica == self._own_index:
                self._own_ids.setdefault(request, deque()).append(request_id)
                self._own_queue.append(request)

    def take_id(self, own_request: Request) -> int:
        """The id of a request that this host's replica has just finished."""
        return self._own_ids[own_request].popleft()

    def finish(self, request_id: int) -> Request:
        request, replica = self._routed.pop(request_id)
        self._loads[replica] -= 1
        return request
