"""The real ledger among simulated workers, stores and faults. One seed replays one history."""
