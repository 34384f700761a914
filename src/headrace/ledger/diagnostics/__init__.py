"""Status, why, history and invariants. Nothing here changes the state."""
