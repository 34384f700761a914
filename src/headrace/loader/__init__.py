"""`stream` for PyTorch. Leases stay with the process that runs the loop; workers only read and collate."""

from headrace.loader.dataset import StreamingDataLoader, StreamingDataset

__all__ = ["StreamingDataLoader", "StreamingDataset"]
