"""A training step as verl drives it, on TransferQueue and on Headrace."""
