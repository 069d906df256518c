"""Small messages between the processes of a run, on the host, whatever the devices are doing."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist

Message = TypeVar("Message")


class Ranks:
    """One process on its own."""

    rank = 0
    size = 1

    def exchange(self, message: Message) -> list[Message]:
        """Every rank's message, in rank order. All ranks call this together."""
        return [message]

    def start_vote(self, yes: bool) -> Callable[[], bool]:
        """Start asking whether any rank says yes. The function returned waits for the answer."""
        return lambda: yes


class _GlooRanks(Ranks):
    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._group = dist.new_group(backend="gloo")

    def exchange(self, message: Message) -> list[Message]:
        messages: list[Any] = [None] * self.size
        dist.all_gather_object(messages, message, group=self._group)
        return messages

    def start_vote(self, yes: bool) -> Callable[[], bool]:
        votes = torch.tensor([int(yes)])
        work = dist.all_reduce(votes, group=self._group, async_op=True)
        return lambda: work.wait() and bool(votes)


@cache
def _ranks_of(world: object) -> Ranks:
    return _GlooRanks()


def connect() -> Ranks:
    """The ranks of this run. All ranks make the first call together."""
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        return _ranks_of(dist.group.WORLD)
    return Ranks()
