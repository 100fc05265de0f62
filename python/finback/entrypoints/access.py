"""Which key a route needs, by SGLang's rules."""

import re
from typing import Literal

from starlette.datastructures import Headers

from finback.config import Config
from finback.config.hosts import is_loopback
from finback.config.keys import Keys
from finback.errors import ServingError

# `control` routes act on other clients' requests. `admin` routes write files on the server. `training` routes change
# what it computes, and count as one of those two; see `training_access`.
Access = Literal["open", "user", "control", "admin", "training"]


def training_access(config: Config, headers: Headers) -> Access:
    """A proxy, or a web page whose name has been pointed at this machine, reaches loopback too, but by another name.

    Any page can have a browser send a GET, with no `Origin`, but the browser then says that it is from another site.
    """
    is_local = (
        is_loopback(config.host.lower())
        and is_loopback(re.sub(r":[0-9]*\Z", "", headers.get("host", "").lower()))
        and headers.get("sec-fetch-site") != "cross-site"
    )
    if is_local or config.open_training_routes or config.keys.admin:
        return "control"
    raise ServingError(
        "beyond loopback, this route needs a server that was started with --admin-api-key or --open-training-routes",
        403,
    )


def check_access(keys: Keys, access: Access, headers: Headers, *, takes_x_api_key: bool) -> None:
    if access == "admin" and keys.admin is None:
        raise ServingError("this route needs a server that was started with --admin-api-key", 403)
    key = {"open": None, "user": keys.api, "control": keys.admin or keys.api, "admin": keys.admin}[access]
    if key is None:
        return
    scheme, _, token = headers.get("authorization", "").partition(" ")
    offered = [token.strip()] if scheme.lower() == "bearer" else []
    offered += [headers.get("x-api-key", "")] if takes_x_api_key else []
    if not any(map(key.matches, offered)):
        name = "admin key" if key is keys.admin else "API key"
        raise ServingError(f"this route needs the server's {name}, in the header `Authorization: Bearer KEY`", 401)
