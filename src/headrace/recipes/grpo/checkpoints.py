"""Keeps the model, the optimizer and the rows of a run in step, so that it can resume after a kill at any moment.

A checkpoint is a file `step-N.pt` and a mark `step-N`. The file is whole before the mark is made, and the mark goes
before the file does. So the newest mark always has its file.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from headrace.client.checkpoint import saving_to
from headrace.client.client import Client
from headrace.errors import CorruptData, InvalidArgument, NoCheckpoint
from headrace.recipes.grpo.settings import Settings
from headrace.store.files import sync_folder

if TYPE_CHECKING:
    from torch.nn import Module
    from torch.optim import Optimizer

# The leases of the killed workers last this long into the next run.
HOST_TIMEOUT_SECONDS = 5.0
_RUN, _DRAFT = "run.json", "headrace-draft"
_STEP = re.compile(r"step-([0-9]+)")


@dataclass(frozen=True)
class Checkpoints:
    folder: Path
    every: int = 10  # steps
    resume: bool = False

    @property
    def service_settings(self) -> dict[str, Any]:
        return {"state_dir": self.folder / "rows", "host_timeout": HOST_TIMEOUT_SECONDS}

    def prepare(self, settings: Settings, **rules: Any) -> None:
        """Begins a run in the folder, or checks that the one there has these settings and rules."""
        if self.every < 1:
            raise InvalidArgument(f"there must be at least 1 step between checkpoints, not {self.every}")
        fixed = {name: value for name, value in asdict(settings).items() if name not in ("steps", "prompts_file")}
        with saving_to(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            found = set(os.listdir(self.folder)) - {_DRAFT}
            if _RUN in found:
                self._require_same(fixed | rules)
            elif found:
                raise InvalidArgument(f"{self.folder} holds {min(found)!r}; a new run needs an empty folder")
            else:
                with self._writing(self.folder / _RUN) as file:
                    file.write(json.dumps(fixed | rules).encode())

    def _require_same(self, ours: dict[str, Any]) -> None:
        if not self.resume:
            raise InvalidArgument(f"{self.folder} holds a run already: pass --resume, or choose another folder")
        try:
            theirs = dict(json.loads((self.folder / _RUN).read_bytes()))
        except (ValueError, TypeError):
            raise CorruptData(f"{self.folder / _RUN} is damaged") from None
        for name, value in ours.items():
            if theirs.get(name) != value:
                raise InvalidArgument(f"the run in {self.folder} has {name}={theirs.get(name)!r}, not {value!r}")

    def rewind(self, client: Client) -> int:
        """Takes the update back to the newest checkpoint, and returns its step. The other stages keep their work."""
        steps = [int(match[1]) for match in map(_STEP.fullmatch, client.marks()) if match]
        if not steps:
            if any(self.folder.glob("step-*.pt")):
                raise NoCheckpoint(f"{self.folder} has a model, but its folder `rows` has lost the mark for it")
            client.mark("step-0")  # it needs no file, since the seed gives the first weights
            return 0
        if (step := max(steps)) and not self._file(step).exists():
            raise NoCheckpoint(f"{self._file(step)} is missing")
        client.rewind(f"step-{step}", tasks=["update"])
        return step

    def save(self, client: Client, step: int, policy: Module, optimizer: Optimizer) -> None:
        """Call it once every rank has committed the step's batch, and the version has advanced."""
        import torch

        with saving_to(self.folder):
            with self._writing(self._file(step)) as file:
                torch.save({"policy": policy.state_dict(), "optimizer": optimizer.state_dict()}, file)
            client.mark(name := f"step-{step}")
            for older in client.marks():
                if older != name and _STEP.fullmatch(older):
                    client.unmark(older)
            for path in self.folder.glob("step-*.pt"):
                if path.stem != name and _STEP.fullmatch(path.stem):
                    path.unlink()

    def load(self, step: int, policy: Module, optimizer: Optimizer | None = None) -> None:
        import torch

        try:
            saved = torch.load(self._file(step), weights_only=True)
        except Exception as error:  # the archive and the unpickler each raise their own
            raise CorruptData(f"cannot load {self._file(step)}: {str(error).partition(chr(10))[0]}") from error
        policy.load_state_dict(saved["policy"])
        if optimizer is not None:
            optimizer.load_state_dict(saved["optimizer"])

    def _file(self, step: int) -> Path:
        return self.folder / f"step-{step}.pt"

    @contextmanager
    def _writing(self, path: Path) -> Iterator[BinaryIO]:
        with (self.folder / _DRAFT).open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        (self.folder / _DRAFT).rename(path)
        sync_folder(self.folder)
