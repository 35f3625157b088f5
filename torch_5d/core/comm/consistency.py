"""Ranks compare what they were given through the job's store, since a collective would need them to agree.

Each posts a digest of its facts, and its error if it has one. The last to arrive reads them all and posts
the verdict, so the store sees a few small requests a rank.

A rank with an error of its own does not wait long, since the others may never come. It withdraws and leaves
word, which they find if they do.
"""

import contextlib
import hashlib
import json
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch.distributed as dist

from torch_5d.core import compat
from torch_5d.core.comm.rank_errors import Fault, RankError, describe_ranks, first_fault, has_peers
from torch_5d.core.errors import PlanError

Facts = Mapping[str, str]

PATIENCE = 5.0  # seconds that a rank with an error waits for the others, and they for its return
REQUESTS = 1000  # a second, from all ranks that poll the store
prefixed: Any = dist.PrefixStore  # Its type stub lacks `append`.


def job_store() -> Any:
    """The default group's store, or None if there is nobody to talk to through it."""
    world: Any = dist.group.WORLD
    return world.get_group_store() if has_peers() and dist.get_backend() != "mpi" else None


@contextlib.contextmanager
def assert_same_on_all_ranks(function: str, facts: Facts, timeout: float | None = None) -> Iterator[None]:
    """Raises `PlanError` on all ranks if their `facts` differ, or if what is inside raises on any.

    What is inside makes no collective.
    """
    if (store := job_store()) is None:
        yield
        return
    world: Any = dist.group.WORLD
    timeout = timeout or (limit.total_seconds() if (limit := compat.timeout(world)) else float("inf"))
    check = ConsistencyCheck(store, function, world.rank(), world.size(), facts)
    try:
        yield
    except Exception as error:
        fault = str(error) if isinstance(error, PlanError) else f"{type(error).__name__}: {error}"
        verdict = ""
        with contextlib.suppress(dist.DistError):
            verdict = check.attend(fault, PATIENCE)
        if verdict in ("", fault):
            raise
        raise PlanError(verdict) from error
    try:
        verdict = check.attend("", timeout)
    except dist.DistError as error:
        raise RankError(
            f"The job's store went away during {function}. Its host, rank 0 or torchrun, has ended."
        ) from error
    if verdict:
        raise PlanError(verdict)


class ConsistencyCheck:
    def __init__(self, store: Any, function: str, rank: int, size: int, facts: Facts) -> None:
        self.function, self.rank, self.size, self.facts = function, rank, size, facts
        self._rounds = prefixed(f"torch_5d/{function}", store)
        number = self._rounds.add(f"rounds/{rank}", 1)
        self.store = prefixed(str(number), self._rounds)
        self.digest = hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]
        if self.store.add(f"seen/{self.digest}", 1) == 1:
            self.store.append("kinds", json.dumps([self.digest, rank, facts]) + "\n")

    def attend(self, fault: str, patience: float) -> str:
        """What is wrong, or "" if nothing is."""
        store = self.store
        store.set(f"says/{self.rank}", json.dumps([self.digest, fault[:2000]]))
        if store.add("count", 1) == self.size:
            store.set("verdict", json.dumps(self._judge()))
        if not self._wait(patience) and self._withdraw():
            return self._alone(fault, patience)
        verdict: str = json.loads(store.get("verdict"))
        if verdict:
            store.add("read", 1)
            deadline = time.monotonic() + PATIENCE
            # The error may end this process, and with rank 0 the store.
            while self.rank == 0 and store.add("read", 0) < self.size and time.monotonic() < deadline:
                time.sleep(0.005)
        return fault if verdict == fault[:2000] else verdict

    def _wait(self, patience: float) -> bool:
        start, pause, abandoned = time.monotonic(), 0.0005, False
        while not self.store.check(["verdict"]):
            waited = time.monotonic() - start
            if waited > patience:
                return False
            if waited > 1 and not abandoned and (abandoned := self._word() is not None):
                patience = min(patience, waited + PATIENCE)
            time.sleep(pause := min(1.3 * pause, max(0.05, 2 * self.size / REQUESTS)))
        return True

    def _word(self) -> tuple[int, str, str] | None:
        """The rank, digest and error of one that has withdrawn and not come back."""
        if not self.store.check(["word"]):
            return None
        rank, digest, fault = json.loads(self.store.get("word"))
        return None if self.store.check([f"says/{rank}"]) else (rank, digest, fault)

    def _withdraw(self) -> bool:
        if self.store.add("count", -1) == self.size - 1:  # The last rank has just come.
            self.store.add("count", 1)
            return False
        self.store.delete_key(f"says/{self.rank}")
        self.store.set(f"came/{self.rank}", "1")
        self._rounds.add(f"rounds/{self.rank}", -1)
        return True

    def _kinds(self) -> list[tuple[str, int, Facts]]:
        return [json.loads(line) for line in self.store.get("kinds").splitlines()]

    def _judge(self) -> str:
        says = [json.loads(x) for x in self.store.multi_get([f"says/{r}" for r in range(self.size)])]
        return self._verdict({rank: (digest, fault) for rank, (digest, fault) in enumerate(says)})

    def _alone(self, fault: str, patience: float) -> str:
        says = {self.rank: (self.digest, fault)}
        if fault:
            self.store.set("word", json.dumps([self.rank, self.digest, fault[:2000]]))
            says |= {rank: (digest, fault) for digest, rank, _ in self._kinds() if rank != self.rank}
        elif word := self._word():
            says[word[0]] = word[1:]
        else:
            raise RankError(
                f"{describe_ranks(self._absent()).capitalize()} did not reach {self.function} within "
                f"{patience:g} s. Every rank must call it: look for an earlier error there."
            )
        return self._verdict(says)

    def _absent(self) -> list[int]:
        if self.size > 256:  # Every rank that came asks, so they share one answer.
            if self.store.add("asked", 1) == 1:
                self.store.set("absent", json.dumps(self._look()))
            return json.loads(self.store.get("absent"))
        return self._look()

    def _look(self) -> list[int]:
        check = self.store.check
        return [r for r in range(self.size) if not (check([f"says/{r}"]) or check([f"came/{r}"]))]

    def _verdict(self, says: Mapping[int, tuple[str, str]]) -> str:
        holders = defaultdict(list)
        for rank, (digest, _) in sorted(says.items()):
            holders[digest].append(rank)
        faults = {rank: Fault.of(PlanError(text)) if text else None for rank, (_, text) in says.items()}
        error = fault.text if (fault := first_fault(faults)) else ""
        if len(holders) == 1:
            return error
        facts = {digest: facts for digest, _, facts in self._kinds()}
        found = differences([(facts[digest], ranks) for digest, ranks in holders.items()])
        different = f"Ranks called {self.function} with different arguments: {found}."
        return f"{different} Pass the same on all ranks. {error}".rstrip()


def differences(kinds: list[tuple[Facts, list[int]]], most: int = 3) -> str:
    """The first facts that differ, each with its values and their ranks."""
    found = []
    for key in dict.fromkeys(key for facts, _ in kinds for key in facts):
        values: dict[str, list[int]] = defaultdict(list)
        for facts, ranks in kinds:
            values[facts.get(key, "absent")] += ranks
        if len(values) > 1:
            shown = [f"{value} on {describe_ranks(ranks)}" for value, ranks in list(values.items())[:most]]
            found.append(f"{key} is {' but '.join(shown)}" + ", and so on" * (len(values) > most))
    return "; ".join(found[:most]) + (f"; and {len(found) - most} more" if len(found) > most else "")
