"""Headrace on Ray: a ledger, and a store on each node. Ray places and restarts them, and carries none of their data."""

from headrace.cluster.finding import Cluster, find
from headrace.cluster.starting import start

__all__ = ["Cluster", "find", "start"]
