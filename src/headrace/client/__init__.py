"""Each operation is written once, as a generator; `drivers` runs it blocking or on an event loop."""
