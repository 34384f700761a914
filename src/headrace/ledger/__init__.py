"""The state machine: a command and the time go in; replies, facts and garbage come out.

Handlers check a command and decide. They change nothing themselves, but record *facts*, which `State.apply` carries
out. The journal holds those facts, so replaying it never depends on how a later release would have decided.
"""

from headrace.ledger.ledger import Effects, Ledger
from headrace.ledger.state import Caller

__all__ = ["Caller", "Effects", "Ledger"]
