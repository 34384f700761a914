"""Puts Headrace in TransferQueue's place without changing what is installed."""

from pathlib import Path

PATH = Path(__file__).with_name("path")  # on `sys.path`, this folder provides `transfer_queue`
