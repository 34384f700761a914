"""All that the ledger knows: partitions, clients and stores. Only `State.apply` changes any of it."""

from headrace.ledger.state.partition import Partition
from headrace.ledger.state.sessions import Caller, Session
from headrace.ledger.state.state import State

__all__ = ["Caller", "Partition", "Session", "State"]
