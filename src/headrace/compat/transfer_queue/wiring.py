"""The controller class that callers are given. Importing this module imports Ray."""

from __future__ import annotations

from copy import copy
from typing import Any

from headrace.compat.transfer_queue import actors

# NeMo-RL patches `options` on this object, so that Ray installs the original TransferQueue with pip for each such
# actor. It is a copy so that the controller which `init` starts does not depend on that download.
TransferQueueController: Any = copy(actors.TransferQueueController)
