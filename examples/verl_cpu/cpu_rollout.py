"""A rollout engine named "cpu", which stands where vLLM or SGLang would. It suits tiny models only.

It supports partial rollout. When verl aborts, each running response goes back with the tokens that it has so far.
verl then loads new weights, and asks for the rest of the response.
"""

import asyncio
from collections import deque
from dataclasses import dataclass, field

import ray
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM
from verl.workers.rollout.base import _ROLLOUT_REGISTRY, BaseRollout
from verl.workers.rollout.replica import RolloutReplica, RolloutReplicaRegistry, TokenOutput


@dataclass
class Request:
    prompt: list[int]
    max_tokens: int
    temperature: float
    answer: asyncio.Future = field(default_factory=asyncio.Future)
    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)


class Server:
    """A Ray actor. Each forward pass adds one token to every running response, and further requests wait in line."""

    def __init__(self, path, response_length, max_running, seconds_per_token):
        self.model = AutoModelForCausalLM.from_pretrained(path).eval()
        self.version = 0
        self.response_length, self.max_running, self.seconds_per_token = response_length, max_running, seconds_per_token
        self.waiting, self.running = deque(), []
        self.paused = False
        self.decoder = None

    async def generate(self, prompt_ids, sampling_params, **_):
        max_tokens = sampling_params.get("max_tokens", self.response_length)
        request = Request(list(prompt_ids), max_tokens, sampling_params["temperature"])
        self.waiting.append(request)
        self._start_decoding()
        return await request.answer

    async def abort_all_requests(self, reject_request=False):
        """Requests that have not started stay in line. So a response that spans two versions has tokens of both."""
        self.paused = True
        for request in list(self.running):
            self._finish(request, "aborted")

    async def resume_generation(self):
        self.paused = False
        self._start_decoding()

    async def load_weights(self, weights, version):
        self.model.load_state_dict(weights)
        self.version = version

    async def sleep(self):
        """There is no GPU memory to give back to the trainer."""

    def _start_decoding(self):
        if self.decoder is None or self.decoder.done():
            self.decoder = asyncio.create_task(self._decode())

    async def _decode(self):
        while not self.paused and (self.running or self.waiting):
            while self.waiting and len(self.running) < self.max_running:
                self.running.append(self.waiting.popleft())
            try:
                self._add_tokens()
            except Exception as error:  # or verl would wait for ever
                while self.running:
                    self.running.pop().answer.set_exception(error)
            await asyncio.sleep(self.seconds_per_token)  # new requests and aborts come in here

    @torch.no_grad()
    def _add_tokens(self):
        requests = list(self.running)
        rows = [torch.tensor(request.prompt + request.tokens) for request in requests]
        # The padding is on the right, where a causal model does not look, so no mask is needed.
        logits = self.model(pad_sequence(rows, batch_first=True), use_cache=False).logits
        for request, row, row_logits in zip(requests, rows, logits):
            log_probs = (row_logits[len(row) - 1] / (request.temperature or 1)).log_softmax(-1)
            token = int(log_probs.exp().multinomial(1) if request.temperature else log_probs.argmax())
            request.tokens.append(token)
            request.log_probs.append(float(log_probs[token]))
            if token == self.model.config.eos_token_id or len(request.tokens) >= request.max_tokens:
                self._finish(request, "completed")

    def _finish(self, request, reason):
        output = TokenOutput(
            token_ids=request.tokens,
            log_probs=request.log_probs,
            stop_reason=reason,
            extra_fields={"global_steps": self.version},
        )
        request.answer.set_result(output)
        self.running = [other for other in self.running if other is not request]


def server_name(rank):
    return f"cpu_server_{rank}"


class Replica(RolloutReplica):
    """The trainer's handle on one server. There is a server for each rank."""

    async def launch_servers(self):
        config = self.config
        seconds_per_token = config.engine_kwargs["cpu"]["seconds_per_token"]
        self._server_address = server_name(self.replica_rank)
        actor = ray.remote(Server).options(name=self._server_address, num_cpus=0)
        self._server_handle = actor.remote(
            self.model_config.path, config.response_length, config.max_num_seqs, seconds_per_token
        )
        self.servers = [self._server_handle]


class Adapter(BaseRollout):
    """Lives in each training rank, and sends that rank's server the new weights."""

    async def update_weights(self, weights, global_steps=None, **_):
        server = ray.get_actor(server_name(torch.distributed.get_rank()))
        await server.load_weights.remote(dict(weights), global_steps)

    async def resume(self, tags):
        pass

    async def release(self):
        pass


RolloutReplicaRegistry.register("cpu", lambda: Replica)
_ROLLOUT_REGISTRY["cpu", "async"] = f"{__name__}.Adapter"
