"""`python -m finback.nodes <ipc folder>`: the hub process."""

import zmq

from finback.errors import StartupError
from finback.messages.child import start_child
from finback.messages.links import Link, hub_address
from finback.messages.nodes import Stop
from finback.nodes.hub import Hub, NodeError
from finback.nodes.security import listen


def main() -> None:
    config, folder = start_child("hub")
    context = zmq.Context()
    parent: Link[Stop] = Link(context, hub_address(folder), Stop, bind=False)
    try:
        with listen(context, config) as router:
            hub = Hub(config, router, parent, folder)
            try:
                stop = hub.run()
            except NodeError as error:
                stop = Stop(str(error))
                parent.send(stop)
            hub.announce(stop)
    except StartupError as error:
        parent.send(Stop(str(error)))
    finally:
        context.destroy()


if __name__ == "__main__":
    main()
