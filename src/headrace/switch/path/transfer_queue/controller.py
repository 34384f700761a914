from headrace.compat.transfer_queue.wiring import TransferQueueController

__all__ = ["TransferQueueController"]
