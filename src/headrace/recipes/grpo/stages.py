"""The stages of GRPO. Each takes rows that have the fields it reads, and writes its own fields back."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

import torch

from headrace.client.batch import Batch
from headrace.errors import InvalidArgument
from headrace.loader import StreamingDataLoader, StreamingDataset
from headrace.protocol.options import Ranks
from headrace.recipes.grpo import collective
from headrace.recipes.grpo.loss import apply_gradients, group_advantages, grpo_loss, make_optimizer
from headrace.recipes.grpo.plan import Job
from headrace.recipes.grpo.policy import Policy, generate, log_probs
from headrace.recipes.grpo.weights import Follower, publish
from headrace.recipes.grpo.workload import make_workload

TOKENS = ["prompt_ids", "response_ids"]
TOKENS_PER_TURN = 4  # of a partial rollout
MICRO_BATCH_ROWS = 64
MAX_PUTS_PER_STEP = 200


def prompts(job: Job) -> None:
    train, settings = job.partitions.train, job.settings
    used = train.status().rows_put // settings.group_size  # by earlier runs
    source, puts = islice(make_workload(settings).prompts(), used, None), Counter[int]()
    while puts[version := train.status().version] < MAX_PUTS_PER_STEP + job.plan.max_staleness:
        train.put({"prompt_ids": list(islice(source, settings.prompts_per_step))}, repeat=settings.group_size)
        puts[version] += 1
    raise InvalidArgument(f"step {version + 1} cannot be filled: almost every group has equal rewards, and is dropped")


def rollout(job: Job) -> None:
    follower = _follower(job)
    done = job.partitions.train.status().tasks["rollout"].finished  # so that a resumed run draws new numbers
    generator = torch.Generator().manual_seed(1000 * (job.settings.seed + done) + job.rank)
    limit = TOKENS_PER_TURN if job.plan.partial_rollout else None
    for batch in _batches(job, ["prompt_ids"], partial=["response_ids"]):
        follower.catch_up(batch.version)
        new = generate(follower.policy, *_tokens(batch), max_new_tokens=limit, generator=generator)
        # Unfinished rows come back to this task, and may go on under newer weights.
        columns = {"response_ids": new.tokens, "sampled_log_probs": new.log_probs}
        batch.extend(columns, done=new.done, version=follower.version)


def reward(job: Job) -> None:
    workload = make_workload(job.settings)
    for batch in _batches(job, TOKENS, writes=["reward"]):
        batch.commit({"reward": workload.rewards(*_tokens(batch))})


def reference(job: Job) -> None:
    policy = make_workload(job.settings).policy().requires_grad_(False)
    for batch in _batches(job, TOKENS, writes=["reference_log_probs"]):
        batch.commit({"reference_log_probs": log_probs(policy, *_tokens(batch))})


def old(job: Job) -> None:
    follower = _follower(job)
    for batch in _batches(job, TOKENS, writes=["old_log_probs"]):
        follower.catch_up(batch.version)
        batch.commit({"old_log_probs": log_probs(follower.policy, *_tokens(batch))})


def update(job: Job) -> None:
    settings, plan, train = job.settings, job.plan, job.partitions.train
    policy = make_workload(settings).policy()
    optimizer = make_optimizer(policy, settings)
    if (checkpoints := job.checkpoints) is not None and job.start:
        checkpoints.load(job.start, policy, optimizer)
    collective.join(job.rank, plan.dp, job.rendezvous)
    dataset = StreamingDataset(
        train,
        "update",
        [*TOKENS, "reward", "sampled_log_probs", "reference_log_probs", "old_log_probs"],
        groups=settings.prompts_per_step,
        ranks=Ranks(job.rank, plan.dp, balance="tokens"),
        length="response_ids",
        max_staleness=plan.max_staleness,
    )
    for step, batch in enumerate(StreamingDataLoader(dataset), start=job.start + 1):
        _backward(policy, batch, job)
        totals = torch.stack([batch["reward"][batch.mask].sum(), batch.mask.sum()])
        collective.all_reduce([totals, *(weights.grad for weights in policy.parameters() if weights.grad is not None)])
        apply_gradients(policy, optimizer, settings)
        if job.rank == 0:
            job.partitions.reports.put(None, tags=[{"reward": float(totals[0] / totals[1])}])
            if step < settings.steps or checkpoints is not None:
                publish(job.partitions.weights, policy, step)
                train.advance(to=step)  # opens the gate
        batch.commit()
        if checkpoints is not None and (step % checkpoints.every == 0 or step == settings.steps):
            collective.barrier()  # a share that is not committed at the mark would be trained again
            if job.rank == 0:
                checkpoints.save(job.client, step, policy, optimizer)
        if step == settings.steps:
            break
        train.wait_version(step)  # or another rank's next take would measure staleness from the version before
    collective.leave()


def _follower(job: Job) -> Follower:
    policy = make_workload(job.settings).policy()
    if job.checkpoints is not None and job.start:  # the published weights may be from after the checkpoint
        job.checkpoints.load(job.start, policy)
    return Follower(job.partitions.weights, policy, job.start)


def _backward(policy: Policy, batch: Batch, job: Job) -> None:
    advantages = group_advantages(batch["reward"], batch.groups)  # on whole groups, before any split
    for micro, micro_advantages in zip(
        batch.micro_batches(MICRO_BATCH_ROWS), torch.split(advantages, MICRO_BATCH_ROWS)
    ):
        loss = grpo_loss(
            log_probs(policy, *_tokens(micro)),
            old=micro["old_log_probs"].unbind(),
            sampled=micro["sampled_log_probs"].unbind(),
            reference=micro["reference_log_probs"].unbind(),
            advantages=micro_advantages,
            settings=job.settings,
            mask=micro.mask,
        )
        torch.autograd.backward(loss)


def _batches(job: Job, fields: list[str], **options: Any) -> Iterable[Batch]:
    """Whatever is ready, up to half a step, so that the next stage starts before this one has finished."""
    most = math.ceil(job.settings.rows_per_step / max(2, job.plan.workers[job.stage]))
    dataset = StreamingDataset(job.partitions.train, job.stage, fields, most, min_size=1, **options)
    # Token ids are read in no time, so prefetching would only keep rows from idle workers.
    return StreamingDataLoader(dataset, prefetch_factor=0)


def _tokens(batch: Batch) -> tuple[Sequence[torch.Tensor], Sequence[torch.Tensor]]:
    return list(batch["prompt_ids"]), list(batch["response_ids"])
