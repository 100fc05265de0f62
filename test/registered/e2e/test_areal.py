"""AReaL's own client drives a server. docs/trainers.md says how to install it."""

import asyncio
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta

import pytest
import torch.distributed as dist

from support.checkpoints import read_tensors, unquantized, write_changed
from support.families import FAMILIES
from support.register import register_cpu_ci, run_tests
from support.server import launch_server, wait_until

register_cpu_ci(est_time=5)

pytestmark = pytest.mark.slow

FIRST, PROMPT = FAMILIES["v4"]["model_path"], list(range(5, 45))
FLAGS = "--device", "cpu", "--dtype", "float32", "--max-total-tokens", 2048, "--skip-tokenizer-init"


@pytest.fixture
def areal(tmp_path, monkeypatch):
    for module in ("engine.sglang_remote", "engine.core.distributed"):
        pytest.importorskip(f"areal.{module}", reason="AReaL's client is not installed; see docs/trainers.md")
    import areal

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    areal.utils.name_resolve.reconfigure(areal.api.cli_args.NameResolveConfig(nfs_record_root=str(tmp_path / "names")))
    return areal


class Trainer:
    """Calls the client as AReaL's FSDP engine does."""

    def __init__(self, areal, server, pp_size, **settings):
        self.areal, self.pp_size, self.groups = areal, pp_size, []
        names = {"experiment_name": "finback", "trial_name": "test", "backend": f"sglang:d1p{pp_size}"}
        config = areal.api.cli_args.InferenceEngineConfig(**names, pause_grace_period=2, **settings)
        self.client = areal.engine.RemoteSGLangEngine(config)
        self.client.initialize(addr=server.url.removeprefix("http://"))

    def close(self):
        self.client.destroy()
        for _, group in self.groups:
            dist.destroy_process_group(group)

    def generate(self, prompt, num_tokens, greedy=True):
        api = self.areal.api
        sampling = api.cli_args.GenerationHyperparameters(max_new_tokens=num_tokens, greedy=greedy, ignore_eos=True)

        async def run():
            try:
                return await self.client.agenerate(api.ModelRequest(input_ids=prompt, gconfig=sampling))
            finally:
                await (await self.areal.workflow_context.get_aiohttp_session()).close()

        return asyncio.run(run())

    def update_from_disk(self, folder):
        done = self.client.update_weights_from_disk(self.areal.api.WeightUpdateMeta("disk", path=folder))
        key = self.areal.utils.names.update_weights_from_disk("finback", "test", self.client.get_version())
        self.areal.utils.name_resolve.add(key, str(time.time()))
        done.result()

    def make_groups(self):
        """One for each pipeline stage. Their stores listen on loopback only."""
        api, timeout = self.areal.api, timedelta(seconds=120)
        for stage in range(self.pp_size):
            listener, name = socket.create_server(("127.0.0.1", 0)), f"update_weight_group_{stage}"
            host, port = listener.getsockname()
            store = dist.TCPStore(host, port, 2, True, wait_for_workers=False, master_listen_fd=listener.detach())
            place = {"nccl_master_address": host, "nccl_master_port": port, "nccl_group_name": name}
            layout = api.ModelAllocation.from_str(self.client.config.backend)
            meta = api.WeightUpdateMeta("xccl", gen_allocation=layout, **place)
            joined = self.client.init_weights_update_group(meta)
            group = self.areal.engine.core.distributed.init_custom_process_group(
                "gloo", timeout=timeout, world_size=2, rank=0, store=dist.PrefixStore(name, store), group_name=name
            )
            joined.result()
            self.groups.append((meta, group))

    def broadcast(self, tensors):
        specs = [
            self.areal.api.ParamSpec(name, tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))
            for name, tensor in tensors
        ]
        for meta, group in self.groups:
            done = self.client.update_weights_from_distributed(meta, specs)
            for _, tensor in tensors:
                dist.broadcast(tensor, group=group, group_src=0)
            done.result()


def bits(response):
    return response.output_tokens, response.output_logprobs


def num_decode_steps(server):
    return sum(count for kind, count in server.state()["step_counts"].items() if kind.startswith("decode"))


@pytest.mark.parametrize("pp_size", [1, 2])
def test_it_generates_through_pauses_and_updates(areal, pp_size, tmp_path):
    has_experts = pp_size == 1
    flags = *FLAGS, "--pp-size", pp_size, "--enable-memory-saver", *["--enable-return-routed-experts"] * has_experts
    with (
        launch_server(FIRST, *flags, "--disable-radix-cache") as server,
        closing(Trainer(areal, server, pp_size, return_routed_experts=has_experts)) as trainer,
        ThreadPoolExecutor() as threads,
    ):
        client, at_start = trainer.client, trainer.generate(PROMPT, 4)
        sampled = trainer.generate(PROMPT, 3, greedy=False)
        assert (len(sampled.output_tokens), len(sampled.output_logprobs), sampled.stop_reason) == (3, 3, "length")
        if has_experts:
            assert len(sampled.routed_experts) == len(PROMPT) + 2 and sampled.routed_experts.any()

        # The pause aborts a request. The client sends the rest of it, which the update aborts before its first token.
        before = num_decode_steps(server)
        interrupted = threads.submit(trainer.generate, PROMPT, 60)
        wait_until(lambda: num_decode_steps(server) >= before + 4)
        client.pause_generation()
        trainer.update_from_disk(write_changed(FIRST, tmp_path / "second"))
        client.set_version(1)
        client.continue_generation()
        tokens, num_old = interrupted.result().output_tokens, interrupted.result().output_versions.count(0)
        assert 4 <= num_old < len(tokens) == 60 and tokens[:4] == at_start.output_tokens
        assert tokens[num_old:][:4] == trainer.generate(PROMPT + tokens[:num_old], min(4, 60 - num_old)).output_tokens
        assert bits(trainer.generate(PROMPT, 4)) != bits(at_start)

        trainer.make_groups()
        client.offload()
        client.onload()
        client.pause_generation()
        tensors = list(unquantized(read_tensors(FIRST)).items())
        for bucket in (tensors[:50], tensors[50:]):
            trainer.broadcast(bucket)
        client.continue_generation()
        assert bits(trainer.generate(PROMPT, 4)) == bits(at_start)
        assert "Traceback" not in server.log()


if __name__ == "__main__":
    run_tests(__file__)
