"""What may be done to a model's rows without changing any result, and why no more."""

import enum
from typing import NamedTuple

from torch_5d.models.verify.alterations import Hook
from torch_5d.runtime.program import Program


class Freedom(enum.IntEnum):
    AS_GIVEN = 0
    PACK = 1  # Documents may be trimmed, moved and packed.
    SHARE = 2  # Their common prefixes may be computed once, too.


class KeptTokens(NamedTuple):
    """Those that no label needs, but that are computed all the same."""

    tails: bool  # Experts' loads count every real token.
    holes: bool  # A window counts the padding within a document.
    left_padding: bool  # A recurrent layer runs over it.


class RepackLimits:
    def __init__(self, program: Program) -> None:
        self.program, found = program, program.movability
        routings = [routed.routing for routed in program.state.routers]
        self.fixed = found.fixed
        if not self.fixed and any(routing.capacity_factor for routing in routings):
            self.fixed = "capacity_factor drops tokens by their order in a microbatch"
        self.kept = KeptTokens(
            bool(program.parts.experts), found.windowed or found.recurrent, found.recurrent
        )
        # The balance loss of a row needs the choices of all its tokens before any backward pass.
        self.whole_rows = any(routing.balance_loss for routing in routings)

    def now(self, hooks: list[Hook]) -> tuple[Freedom, str]:
        """For the model in its present mode, and the reason."""
        found, model = self.program.movability, self.program.parts.model
        if self.fixed:
            return Freedom.AS_GIVEN, self.fixed
        if hooks:
            return Freedom.AS_GIVEN, f"{hooks[0].module_name} has a {hooks[0].kind}, which expects them"
        if self.program.parts.auxiliary:
            return Freedom.PACK, "an auxiliary loss may read the tokens that follow a prefix"
        if found.recurrent:
            return Freedom.PACK, "some of its layers scan, index or count a whole document's tokens"
        if (found.draws and model.training) or any(m.training and getattr(m, key) for m, key in found.rates):
            return Freedom.PACK, "in training each row draws its own dropout"
        return Freedom.SHARE, ""
