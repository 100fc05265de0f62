"""`python -m finback.entrypoints.peer <ipc folder> <index>`: a tokenizer process other than the first."""

import asyncio
import socket
import sys

from finback.config import Config
from finback.entrypoints.listener import join_port
from finback.errors import StartupError
from finback.messages.child import start_child
from finback.messages.peers import Close, Listen, ToPeer


async def _serve(config: Config, folder: str, index: int) -> None:
    """Runs until process 0 ends it."""
    from finback.entrypoints.frontend import Frontend
    from finback.tokenizer.children import SchedulerLink
    from finback.tokenizer.client import SchedulerClient
    from finback.tokenizer.peers import Secondary, bulk_path
    from finback.tokenizer.text_files import with_kept_text_files

    client = SchedulerClient(SchedulerLink(folder, index), config.watchdog_timeout)
    peers = Secondary(config, folder, index)
    frontend = Frontend(with_kept_text_files(config, folder) if peers.lane else config, client, peers)
    loading = asyncio.create_task(frontend.load())

    async def answer(question: ToPeer) -> object:
        if not isinstance(question, Listen):
            return await frontend.answer(question)
        peers.listen = question
        await loading
        if peers.lane:
            frontend.listen(socket.create_server(bulk_path(folder, index), family=socket.AF_UNIX))
        else:
            frontend.listen(join_port(question.host, question.port))
        return None

    peers.answer = answer
    try:
        await loading
    except StartupError as error:
        client.close(f"tokenizer process {index}: {error}")
    await client.closed.wait()
    await peers.ask_primary(Close(client.failure))
    await asyncio.Event().wait()


if __name__ == "__main__":
    launch = start_child("server")
    import uvloop

    uvloop.run(_serve(*launch, int(sys.argv[2])))
