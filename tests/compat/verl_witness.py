"""A checkpoint callback for verl. It tells the tests what the trainer really built from their settings."""

import json
from pathlib import Path

from verl.trainer.ppo.checkpoint_callback import CheckpointCallback


class Witness(CheckpointCallback):
    def on_save(self, trainer, checkpoint_dir, **_):
        buffer = type(trainer.replay_buffer)
        facts = {
            "buffer": f"{buffer.__module__.partition('.')[0]}.{buffer.__name__}",
            "ranks": trainer.actor_rollout_wg.world_size,
        }
        Path(checkpoint_dir).parents[1].joinpath("witness.json").write_text(json.dumps(facts))
