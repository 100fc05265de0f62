"""The tiny V4.1 model with an image tower, its goldens, and a host of images on loopback."""

import base64
import io
import json
import shutil
import struct
import threading
import time
import zlib
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import numpy as np
from safetensors import safe_open

from support.oracle import assert_exact, generate, output_logprobs, prompt_logprobs
from support.server import TINY_V41

FOLDER = Path(TINY_V41).parents[1] / "v41-vision-tiny"
IMAGES = FOLDER / "images"
GOLDEN = json.loads((FOLDER / "golden.json").read_text())
CASES = {case["name"]: case for case in GOLDEN["cases"]}
PLACEHOLDER_ID = 1014


def write_model(folder):
    """The text model's files, with the tower as one more shard."""
    for path in [*Path(TINY_V41).iterdir(), FOLDER / "config.json", FOLDER / "tower.safetensors"]:
        shutil.copyfile(path, folder / path.name)
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    with safe_open(folder / "tower.safetensors", "np") as tower:
        weight_map = index["weight_map"] | dict.fromkeys(tower.keys(), "tower.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return str(folder)


def in_base64(image):
    """A golden image by name, or any bytes."""
    return base64.b64encode((IMAGES / image).read_bytes() if isinstance(image, str) else image).decode()


def data_url(image):
    return f"data:image/png;base64,{in_base64(image)}"


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def png_that_declares(width, height):
    data = (IMAGES / "small.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def run_cases(engine, names, max_new_tokens, scored=(), **fields):
    prompts = [CASES[name]["prompt_ids"] for name in names]
    images = [[IMAGES / file for file in CASES[name]["images"]] for name in names]
    return generate(engine, prompts, max_new_tokens, scored, image_data=images, **fields)


def assert_rule_a(engine, names, replay, scored=(), max_new_tokens=4, **fields):
    """Runs the cases as one batch and returns the replies."""
    replies = run_cases(engine, names, max_new_tokens, scored, **fields)
    for index, (name, reply) in enumerate(zip(names, replies, strict=True)):
        case = CASES[name]
        expected = case["replay_sglang" if replay and index not in scored else "exact"]
        assert reply["meta_info"]["prompt_tokens"] == len(case["input_ids"]), name
        assert reply["output_ids"] == expected["greedy_ids"][:max_new_tokens], name
        assert_exact(output_logprobs(reply), expected["greedy_logprobs"][:max_new_tokens], f"{name}: output")
        if index in scored:
            assert [token_id for _, token_id, _ in reply["meta_info"]["input_token_logprobs"]] == case["input_ids"]
            assert_exact(prompt_logprobs(reply), expected["prompt_logprobs"], f"{name}: prompt")
    return replies


def assert_rule_b(engine):
    """Over the logprobs of the prompts' text tokens."""
    errors = []
    for case, reply in zip(CASES.values(), run_cases(engine, CASES, 2, range(len(CASES))), strict=True):
        is_text = np.ones(len(case["input_ids"]), bool)
        for start, length in case["spans"]:
            is_text[start : start + length] = False
        errors += np.abs(np.subtract(prompt_logprobs(reply), case["exact"]["prompt_logprobs"]))[is_text[1:]].tolist()
    median, p90 = np.percentile(errors, [50, 90])
    print(report := f"with images: median {median:.4f}, p90 {p90:.4f} of {len(errors)}")
    assert median <= 0.04 and p90 <= 0.13, report


class _Handler(BaseHTTPRequestHandler):
    """`/file/NAME`, `/changing`, `/to/URL`, `/hops/N`, `/endless` and `/slow`."""

    def setup(self):
        self.server.num_connections += 1
        super().setup()

    def do_GET(self):
        _, kind, rest = f"{self.path}/".split("/", 2)
        rest = unquote(rest.removesuffix("/"))
        if kind in ("to", "hops"):
            self._begin(
                302, Location=rest if kind == "to" else f"/hops/{int(rest) - 1}" if int(rest) > 1 else "/changing"
            )
        elif kind in ("file", "changing"):
            self._begin(200)
            self.wfile.write((IMAGES / (rest or self.server.current)).read_bytes())
        elif kind in ("endless", "slow"):
            self._begin(200)
            self._send_until_closed(*((2**16, 0) if kind == "endless" else (1, 0.02)))
        else:
            self._begin(404)

    def _begin(self, status, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def _send_until_closed(self, size, pause):
        self.server.sending.add(self)
        with suppress(OSError):
            while True:
                self.wfile.write(bytes(size))
                time.sleep(pause)
        self.server.sending.remove(self)

    def log_message(self, *arguments):
        pass


@contextmanager
def image_host():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as host:
        host.num_connections, host.sending, host.current = 0, set(), "twin_a.png"
        host.url = f"http://127.0.0.1:{host.server_port}"
        threading.Thread(target=host.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield host
        finally:
            host.shutdown()
