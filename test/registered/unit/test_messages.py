"""What its receiver could not read is refused at the sender, so nobody waits for an answer to it."""

import asyncio
import tempfile
from contextlib import asynccontextmanager, closing

import pytest
import zmq
from msgspec.structs import replace

from finback.errors import RequestError, ServingError
from finback.messages.control import FailUpdate
from finback.messages.frontends import FromFrontend
from finback.messages.links import Link, frontend_address
from finback.messages.peers import AbortRid, GetTally, IsBusy
from finback.messages.requests import Generate, Reply, Sampling, pack_ids
from finback.tokenizer.channel import Channel
from finback.tokenizer.children import SchedulerLink
from finback.tokenizer.client import SchedulerClient
from finback.tokenizer.control import read_command, run_command
from finback.tokenizer.sequence import TokenizedRequest
from support.register import register_cpu_ci, run_tests

register_cpu_ci(est_time=1)

GOOD = Generate(0, pack_ids([5]), Sampling())


def run(test):
    asyncio.run(asyncio.wait_for(test, 30))


@asynccontextmanager
async def client_and_scheduler():
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(SchedulerClient(SchedulerLink(folder, 0), 300)) as client,
        zmq.Context() as context,
    ):
        scheduler = Link(context, frontend_address(folder), FromFrontend, bind=False)
        with scheduler.socket:
            scheduler.socket.rcvtimeo = 30_000
            scheduler.send(Reply(0, {}))
            assert client._children.link.socket.poll(30_000)  # until they are connected, the client's sends are lost
            yield client, scheduler


def requests(*messages):
    plain = {"parent_rids": (), "stops": None, "keep_stop": False, "skip_special_tokens": True}
    plain |= {"stream_interval": None, "logprob_start": None, "wants_logprob_text": False}
    return [TokenizedRequest(message=replace(each, key=n), rid=str(n), **plain) for n, each in enumerate(messages)]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"sampling": Sampling(top_k=1.5)}, "top_k: expected `int`, got `float`"),
        ({"priority": 2**64}, "request: can't serialize ints"),
        ({"cache_salt": "\ud800"}, "request: .* surrogates not allowed"),
        ({"dp_rank": object()}, "request: encoding objects of type object"),
    ],
    ids=["type", "size", "surrogate", "object"],
)
def test_a_batch_that_cannot_be_sent_leaves_nothing_open(fields, cause):
    async def test():
        async with client_and_scheduler() as (client, scheduler):
            with pytest.raises(RequestError, match=cause):
                client.submit(requests(GOOD, replace(GOOD, **fields)), None)
            assert not client.is_busy
            client.submit(requests(GOOD), None)  # under the same rid
            assert scheduler.receive().requests == [GOOD]

    run(test())


def test_a_rewritten_field_is_judged_as_the_scheduler_will_get_it_and_fails_its_update():
    join = {"master_address": "[]", "master_port": 29500, "rank_offset": 1, "world_size": 2}

    async def test():
        async with client_and_scheduler() as (client, scheduler):
            with pytest.raises(RequestError, match="master_address: expected `str` of length >= 1"):
                await run_command(client, read_command("init_weights_update_group", join))
            command = read_command("update_weights_from_disk", {"model_path": "a" * 4096})
            update = asyncio.create_task(run_command(client, command))
            first = await asyncio.to_thread(scheduler.receive)
            assert first.command == FailUpdate()
            scheduler.send(Reply(first.key, {"problem": ""}))
            with pytest.raises(RequestError, match="model_path: expected `str` of length <= 4096"):
                await update
            assert not client._calls

    run(test())


def test_a_question_to_another_tokenizer_process_always_ends():
    async def answer(question):
        return {GetTally(): object(), IsBusy(): True}[question]

    async def test():
        with (
            zmq.Context() as context,
            closing(Channel(context, "inproc://peer", answer, bind=True)),
            closing(Channel(context, "inproc://peer", answer, bind=False)) as channel,
        ):
            with pytest.raises(RequestError, match="rid: expected `str"):
                await channel.ask(AbortRid(7))
            with pytest.raises(ServingError, match="KeyError in finback"):
                await channel.ask(AbortRid("7"))
            with pytest.raises(ServingError, match="in finback"):  # its answer cannot be sent
                await channel.ask(GetTally())
            assert await channel.ask(IsBusy())

    run(test())


if __name__ == "__main__":
    run_tests(__file__)
