"""Decides which waiting job goes first. It knows nothing of bots.

The queue is a tree, kept sorted at every level: priority, user, group, then one lane per shape.
Each node knows the shapes below it, so a search skips whole branches that a bot cannot serve. If there are many
such branches, it starts from the lanes of the bot's shapes instead.
"""

import heapq
from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from ..model import Job, Policy, Shape

LANES_TRIED_MAX = 32
# A search from the top visits this many branches before it asks whether one from the shapes would be shorter.
BRANCHES_TRIED_MAX = 24

Rank = tuple[float, int, Any]  # Two numbers that no sibling shares, then the thing ranked.


@dataclass(slots=True, eq=False)
class Share:
    """What one user, or one group of one user, has of the farm. A group's throttled jobs have a share of their own."""

    name: str
    turn: int  # When it last started or finished a job. Among equals, the longest ago goes first.
    running_max: int | None = None
    running: int = 0
    queued: int = 0
    nodes: "dict[int, _Node]" = field(default_factory=dict)  # By priority.
    groups: "dict[str | tuple[str, str, int], Share]" = field(default_factory=dict)

    @property
    def is_capped(self) -> bool:
        return self.running_max is not None and self.running >= self.running_max


@dataclass(slots=True, eq=False)
class _Node:
    parent: "_Node | None" = None
    share: Share | None = None
    rank: Rank | None = None
    ranking: list[Rank] = field(default_factory=list)
    shapes: dict[Shape, int] = field(default_factory=dict)  # How many lanes below have each.
    lanes: "dict[Shape, _Lane]" = field(default_factory=dict)  # Of a group.


@dataclass(slots=True, eq=False)
class _Lane:
    parent: _Node
    shape: Shape
    priority: int
    rank: Rank | None = None
    size: int = 0
    # A heap. A removed job's ticket stays until it surfaces; the top is always a live one.
    tickets: list[tuple[float, int, Job]] = field(default_factory=list)


def _rerank(item: _Node | _Lane, rank: Rank | None) -> None:
    assert item.parent
    ranking = item.parent.ranking
    if item.rank:
        del ranking[bisect_left(ranking, item.rank)]
    item.rank = rank
    if rank:
        insort(ranking, rank)


def _lanes_in_order(group: _Node, shapes: set[Shape]) -> Iterator[_Lane]:
    """Tries the group's first lanes one by one, and then picks out and sorts the rest that matter."""
    ranking = group.ranking
    for _, _, lane in ranking[:LANES_TRIED_MAX]:
        if lane.shape in shapes:
            yield lane
    if len(ranking) > LANES_TRIED_MAX:
        lanes, tried = group.lanes, ranking[LANES_TRIED_MAX - 1]
        rest = [rank for shape in lanes.keys() & shapes if (rank := lanes[shape].rank) and rank > tried]
        heapq.heapify(rest)
        while rest:
            yield heapq.heappop(rest)[2]


def _place_of(lane: _Lane) -> tuple[int, Rank | None, Rank | None, Rank | None]:
    """Sorts lanes as a walk of the tree meets them."""
    group = lane.parent
    assert group.parent
    return lane.priority, group.parent.rank, group.rank, lane.rank


def _throttle_key(job: Job) -> tuple[str, str, int]:
    return job.group, job.instance, job.max_running


class Queue:
    def __init__(self, policy: Policy) -> None:
        self.size = 0
        self.running = 0
        self.users: dict[str, Share] = {}
        self.throttles = 0  # How many groups' shares have a limit.
        self._policy = policy
        self._levels: dict[int, _Node] = {}
        self._priorities: list[int] = []
        self._lanes: dict[Shape, dict[_Lane, None]] = {}
        self._turns = count()

    def add(self, job: Job, shape: Shape, expected_seconds: float) -> None:
        user, group = self._shares(job)
        job.user, job.group = user.name, group.name  # One copy of each name, however many jobs wait.
        node = group.nodes.get(job.priority) or self._grow(job.priority, user, group)
        lane = node.lanes.get(shape)
        if lane is None:
            lane = node.lanes[shape] = _Lane(node, shape, job.priority)
            self._lanes.setdefault(shape, {})[lane] = None
            self._count_lane(lane, 1)
        job.shape, job.ticket = shape, (-expected_seconds, job.id, job)
        shape.jobs[job.id] = job
        heapq.heappush(lane.tickets, job.ticket)
        if lane.tickets[0] is job.ticket:
            _rerank(lane, (-expected_seconds, job.id, lane))
        lane.size += 1
        user.queued += 1
        group.queued += 1
        self.size += 1

    def remove(self, job: Job) -> None:
        assert job.shape
        user, group = self._shares(job)
        lane = group.nodes[job.priority].lanes[job.shape]
        was_first = lane.tickets[0] is job.ticket
        del job.shape.jobs[job.id]
        job.shape = job.ticket = None
        lane.size -= 1
        user.queued -= 1
        group.queued -= 1
        self.size -= 1
        if not lane.size:
            self._prune(lane, job.priority)
            self._drop_idle_shares(job, user, group)
        elif was_first:
            tickets = lane.tickets
            while tickets[0][2].ticket is not tickets[0]:
                heapq.heappop(tickets)
            _rerank(lane, (*tickets[0][:2], lane))
        elif len(lane.tickets) > 2 * lane.size:
            lane.tickets = [ticket for ticket in lane.tickets if ticket[2].ticket is ticket]
            heapq.heapify(lane.tickets)

    def count_running(self, job: Job, change: int) -> None:
        """Notes that a job started (1) or stopped (-1)."""
        self.running += change
        user, group = self._shares(job)
        for share in (user, group):
            share.running += change
            share.turn = next(self._turns)
            for node in share.nodes.values():
                _rerank(node, (share.running, share.turn, node))
        self._drop_idle_shares(job, user, group)

    def holds(self, shape: Shape, priority: int, user: str | None = None) -> bool:
        """Whether any job of this shape waits at this priority: anyone's, or that user's."""
        if user is None:
            node = self._levels.get(priority)
        else:
            node = self.users[user].nodes.get(priority) if user in self.users else None
        return node is not None and shape in node.shapes

    def has_more_urgent(self, priority: int) -> bool:
        return bool(self._priorities) and self._priorities[0] < priority

    def shares_of(self, job: Job) -> tuple[Share, Share]:
        """Its user's and its group's, for a job that is queued or has a lease."""
        user = self.users[job.user]
        return user, user.groups[_throttle_key(job) if job.max_running else job.group]

    def is_capped(self, job: Job) -> bool:
        """Whether a queued job's user or group has as many jobs running as it may."""
        return any(share.is_capped for share in self.shares_of(job))

    def in_order(self, shapes: set[Shape]) -> Iterator[Job]:
        """The best job of each of those shapes, best first. Change nothing meanwhile."""
        unseen, tried, tried_max = shapes, 0, BRANCHES_TRIED_MAX

        def has_tried_enough() -> bool:
            nonlocal tried, tried_max
            tried += 1
            if tried == BRANCHES_TRIED_MAX:
                tried_max += sum(map(len, filter(None, map(self._lanes.get, unseen))))
            return tried >= tried_max

        for priority in self._priorities:
            level = self._levels[priority]
            if level.shapes.keys().isdisjoint(unseen):
                if has_tried_enough():
                    return (yield from self._from_shapes(unseen))
                continue
            # Most searches end at the first job, so only a longer one pays for a set of its own.
            here = unseen
            for _, _, user in level.ranking:
                if user.shapes.keys().isdisjoint(here) or user.share.is_capped:
                    if has_tried_enough():
                        return (yield from self._from_shapes(unseen))
                    continue
                for _, _, group in user.ranking:
                    for lane in () if self.throttles and group.share.is_capped else _lanes_in_order(group, here):
                        yield lane.tickets[0][2]
                        if here is unseen:
                            here = level.shapes.keys() & unseen
                            unseen = set(unseen)
                        here.remove(lane.shape)
                        unseen.remove(lane.shape)
                    if not here:
                        break
                    if has_tried_enough():
                        return (yield from self._from_shapes(unseen))
                if not here:
                    break

    def _from_shapes(self, shapes: set[Shape]) -> Iterator[Job]:
        """Like `in_order`, at a cost that follows only the lanes of those shapes."""
        lanes = [lane for shape in shapes for lane in self._lanes.get(shape, ())]
        seen = set()
        for lane in sorted(lanes, key=_place_of):
            job = lane.tickets[0][2]
            if lane.shape not in seen and not self.is_capped(job):
                seen.add(lane.shape)
                yield job

    def fronts_of(self, user: str) -> Iterator[Job]:
        """The first job of each of a user's lanes, best first. Change nothing meanwhile."""
        nodes = self.users[user].nodes if user in self.users else {}
        return (
            lane.tickets[0][2]
            for priority in sorted(nodes)
            for _, _, group in nodes[priority].ranking
            if not group.share.is_capped
            for _, _, lane in group.ranking
        )

    def fronts(self, shapes: set[Shape], more_urgent_than: int) -> list[Job]:
        """The first job of each lane of those shapes, best first, unless its user or group is at its limit."""
        lanes = [lane for shape in shapes for lane in self._lanes.get(shape, ()) if lane.priority < more_urgent_than]
        jobs = (lane.tickets[0][2] for lane in sorted(lanes, key=_place_of))
        return [job for job in jobs if not self.is_capped(job)]

    def count_startable(self, shapes: set[Shape]) -> dict[Shape, int]:
        """How many jobs of each shape could start, within their users' and groups' limits. The best come first."""
        counts, counted = dict[Shape, int](), dict[Share, int]()
        for lane in sorted((lane for shape in shapes for lane in self._lanes.get(shape, ())), key=_place_of):
            limited = [one for one in self.shares_of(lane.tickets[0][2]) if one.running_max is not None]
            rooms = ((one.running_max or 0) - one.running - counted.get(one, 0) for one in limited)
            if (number := min([lane.size, *rooms])) > 0:
                counts[lane.shape] = counts.get(lane.shape, 0) + number
                for share in limited:
                    counted[share] = counted.get(share, 0) + number
        return counts

    def behind(self, job: Job, limit: int) -> list[Job]:
        """The next jobs in a queued job's lane, in order. It walks the heap, so the lane's length costs nothing."""
        assert job.shape and job.ticket
        tickets = self.shares_of(job)[1].nodes[job.priority].lanes[job.shape].tickets
        found, edge = list[Job](), [(tickets[0][:2], 0)]
        while edge and len(found) < limit:
            ticket = tickets[index := heapq.heappop(edge)[1]]
            if ticket[2].ticket is ticket and ticket > job.ticket:
                found.append(ticket[2])
            for child in range(2 * index + 1, min(2 * index + 3, len(tickets))):
                heapq.heappush(edge, (tickets[child][:2], child))
        return found

    def _shares(self, job: Job) -> tuple[Share, Share]:
        user = self.users.get(job.user)
        if user is None:
            user = self.users[job.user] = Share(job.user, next(self._turns), self._policy.limits(job.user).running)
        key = _throttle_key(job) if job.max_running else job.group
        group = user.groups.get(key)
        if group is None:
            group = user.groups[key] = Share(job.group, next(self._turns), job.max_running or None)
            self.throttles += bool(job.max_running)
        return user, group

    def _drop_idle_shares(self, job: Job, user: Share, group: Share) -> None:
        if not (group.running or group.queued):
            del user.groups[_throttle_key(job) if job.max_running else job.group]
            self.throttles -= bool(job.max_running)
            if not user.groups:
                del self.users[job.user]

    def _grow(self, priority: int, *shares: Share) -> _Node:
        node = self._levels.get(priority)
        if node is None:
            node = self._levels[priority] = _Node()
            insort(self._priorities, priority)
        for share in shares:
            if priority not in share.nodes:
                child = share.nodes[priority] = _Node(node, share)
                _rerank(child, (share.running, share.turn, child))
            node = share.nodes[priority]
        return node

    def _prune(self, lane: _Lane, priority: int) -> None:
        self._count_lane(lane, -1)
        _rerank(lane, None)
        node = lane.parent
        del node.lanes[lane.shape], self._lanes[lane.shape][lane]
        if not self._lanes[lane.shape]:
            del self._lanes[lane.shape]
        while node.parent and node.share and not node.ranking:
            _rerank(node, None)
            del node.share.nodes[priority]
            node = node.parent
        if not node.ranking:
            del self._levels[priority], self._priorities[bisect_left(self._priorities, priority)]

    @staticmethod
    def _count_lane(lane: _Lane, change: int) -> None:
        node = lane.parent.parent
        while node:
            if lanes := node.shapes.get(lane.shape, 0) + change:
                node.shapes[lane.shape] = lanes
            else:
                del node.shapes[lane.shape]
            node = node.parent
