"""The passing of a large request to a bulk process."""

import asyncio

import uvloop

from finback.entrypoints.forwarding import ForwardedResponse
from finback.entrypoints.tracking import SCOPE_KEY, RequestMetadata
from support.register import register_cpu_ci, run_tests

register_cpu_ci(est_time=1)


def test_a_client_that_leaves_while_its_body_is_passed_on(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a socket's path must be short
    metadata, body, sent = RequestMetadata("id", ""), [bytearray(2**16)] * 64, []

    async def receive():
        return {"type": "http.disconnect"}

    async def send(message):
        sent.append(message)

    async def forward():
        accepted = asyncio.Queue()
        async with await asyncio.start_unix_server(lambda *streams: accepted.put_nowait(streams), "bulk"):
            scope = {"method": "POST", "path": "/generate", "headers": [], SCOPE_KEY: metadata}
            await ForwardedResponse("bulk", body)(scope, receive, send)
            reader, writer = await accepted.get()
            arrived = await reader.read()
            writer.close()
        return arrived

    arrived = uvloop.run(asyncio.wait_for(forward(), 20))
    assert arrived.startswith(b"POST /generate") and len(arrived) < 64 * 2**16
    assert (metadata.status_code, sent) == (408, [])


if __name__ == "__main__":
    run_tests(__file__)
