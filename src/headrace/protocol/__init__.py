"""Typed messages, framing and the handshake. Nothing here does I/O."""
