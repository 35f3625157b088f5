"""One case: every peer qualifies, and then the fastest take turns with ours and the limit."""

import contextlib
import importlib
import importlib.util
import sys
from functools import partial

from benchmarks.step import link, meters, ours
from benchmarks.step.cases import RANKS
from benchmarks.step.team import Failed, Team

_PEERS = {
    "by_hand": "torch",
    "with_transformers": "accelerate",
    "with_torchtitan": "torchtitan",
    "with_deepspeed": "deepspeed",
}
# Of the first loss, and of what the first update takes off it.
_TOLERANCES = {"fp32": (1e-5, 1e-3), "bf16": (1e-3, 2e-2)}
_ROUNDS = ((7, 2.5), (5, 9), (3, float("inf")))  # for a step of less than so many seconds
_CLOSE = 1.1  # A peer within this of the fastest stays in, if there is memory for it.


def peer_modules():
    """Imported here, so that all ranks are forked with them."""
    if missing := [package for package in _PEERS.values() if not importlib.util.find_spec(package)]:
        sys.exit(f"The benchmark needs {', '.join(missing)}. Install torch-5d with its extra, [bench].")
    return [importlib.import_module(f"benchmarks.step.{name}") for name in _PEERS]


def disagreement(losses, expected, precision):
    (first, second), (own, update) = expected, _TOLERANCES[precision]
    fall = losses[0] - losses[1]
    if abs(losses[0] - first) <= own * first and abs(fall - (first - second)) <= update * abs(first - second):
        return None
    return f"its first two losses are {losses}, and ours {expected}"


class Contest:
    def __init__(self, case, modules):
        self.case, self.teams, self.first, self.left_out = case, {}, {}, {}
        self.peers = {name: make for module in modules for name, make in module.contenders(case).items()}

    def _enter(self, name, make):
        """A first step warms up. The second has the optimizer's state, and so the peak."""
        self.teams[name] = team = Team(partial(make, self.case))
        warm, second = team.step(), team.step()
        self.first[name] = {"losses": [warm.loss, second.loss], **second._asdict()}
        del self.first[name]["loss"]

    def _dismiss(self, name):
        if team := self.teams.pop(name, None):
            team.close()

    def _qualify(self):
        for name, make in self.peers.items():
            try:
                self._enter(name, make)
            except Failed as error:
                self.left_out[name] = str(error).strip().splitlines()[-1][:200]
                self._dismiss(name)
                continue
            best, *others = sorted(self.teams, key=lambda name: self.first[name]["seconds"])
            # Room for two more teams, and for what their allocators waste.
            room = meters.spare() > 2.5 * RANKS * self.first[best]["memory"]
            for place, other in enumerate(others):
                if place or not room or self.first[other]["seconds"] > _CLOSE * self.first[best]["seconds"]:
                    self._dismiss(other)
        if not self.teams:
            raise Failed(f"No peer runs {self.case}: {self.left_out}")
        self._enter("ours", ours.ours)
        for name in self.peers.keys() & self.first.keys():
            if fault := disagreement(
                self.first[name]["losses"], self.first["ours"]["losses"], self.case.precision
            ):
                raise Failed(f"{name} does not train as we do in {self.case}: {fault}.")

    def _turns(self, names, rounds):
        times = {name: [] for name in names}
        for turn in range(rounds):
            for name in names[:: (-1) ** turn]:
                times[name].append(self.teams[name].step().seconds)
        return times

    def _start(self, name, make):
        self.teams[name] = Team(partial(make, self.case))
        self.teams[name].step()
        return name

    def run(self, rounds):
        """A result for each link."""
        with contextlib.ExitStack() as stack:
            stack.callback(lambda: [self._dismiss(name) for name in list(self.teams)])
            self._qualify()
            racing, times = list(self.teams), {}
            rounds = rounds or next(n for n, most in _ROUNDS if self.first["ours"]["seconds"] < most)
            for name in self.case.links:
                yardsticks = [self._start("limit", ours.limit)] if name == "loopback" else []
                with link.using(name):
                    times[name] = self._turns(racing + yardsticks, rounds)
                self._dismiss("limit")
            for name in racing:
                self._dismiss(name)
            losses = [
                self._start(name, partial(ours.loss_alone, fused=name == "fused"))
                for name in ("stock", "fused")
            ]
            alone = self._turns(losses, 2)
        shared = {"first": self.first, "left_out": self.left_out, "loss_alone": alone}
        return [
            {"case": self.case._replace(links=(name,))._asdict(), "seconds": x, **shared}
            for name, x in times.items()
        ]
