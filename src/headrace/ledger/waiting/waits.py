"""Every kind of waiting call, together."""

from __future__ import annotations

from headrace.ledger.commands.budget import MemoryBudget
from headrace.ledger.state import State
from headrace.ledger.waiting.puts import Puts
from headrace.ledger.waiting.samplers import Samplers
from headrace.ledger.waiting.takes import Takes
from headrace.ledger.waiting.waiters import Waiters
from headrace.ledger.waiting.watches import Watches


class Waits(Waiters):
    def __init__(self, state: State, budget: MemoryBudget, sampler_names: tuple[str, ...]) -> None:
        super().__init__(state)
        self.samplers = Samplers(self, sampler_names)
        self.takes, self.watches, self.puts = Takes(self, self.samplers), Watches(self), Puts(self, budget)

    def wake(self, partition: str) -> None:
        """Call after it has changed."""
        self.takes.wake(partition)
        self.watches.wake(partition)
        self.puts.wake(partition)

    def session_lost(self, session: int) -> None:
        for waiter in list(self.by_session.get(session, ())):
            self.cancel(waiter.caller)
        self.samplers.session_lost(session)
        # It may have been the last of a set of ranks, whose reserved rows others can now have.
        self.state.touched.update(dict.fromkeys(self.takes.by_partition))
