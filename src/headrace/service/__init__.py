"""The process around the ledger and a store: sockets, the journal and time. It never unpickles or imports torch."""
