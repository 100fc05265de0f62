"""From a source to a canvas and the vectors of its span, and the rules for hosts and files."""

import asyncio
import hashlib
import io
import json
import os
import socket
import threading
from array import array
from types import SimpleNamespace
from urllib.parse import quote, quote_from_bytes

import msgspec
import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from safetensors.torch import load_file

from finback.config import resolve_config
from finback.config.memory import image_bytes, reserved_bytes, step_bytes
from finback.config.vision import CACHED_IMAGES, Size
from finback.errors import ContextOverflowError, RequestError, StartupError
from finback.messages import requests
from finback.messages.plans import ImageRows, TowerLayers
from finback.tokenizer.images import loader
from finback.tokenizer.images.canvas import ImageError, draw
from finback.tokenizer.images.download import is_public
from finback.tokenizer.images.sources import read_local
from finback.tokenizer.images.spans import expand
from finback.tokenizer.input_processor import InputProcessor, read_request
from finback.tokenizer.limits import Quota
from finback.worker.images import ImageEncoder
from finback.worker.layout import Stage, StageLayout, StageShape
from finback.worker.worker import load_model
from support.register import register_cpu_ci, run_tests
from support.server import TINY_V41
from support.vision import (
    CASES,
    FOLDER,
    GOLDEN,
    IMAGES,
    PLACEHOLDER_ID,
    data_url,
    image_host,
    in_base64,
    png_that_declares,
    saved,
    write_model,
)

register_cpu_ci(est_time=4)

SMALL = (IMAGES / "small.png").read_bytes()
LISTED = {"allowed_media_domains": ["127.0.0.1"]}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return resolve_config(model_path=write_model(tmp_path_factory.mktemp("model")), device="cpu", dtype="float32")


@pytest.fixture(scope="module")
def released(config):
    return msgspec.structs.replace(config.vision, min_pixels=295_936, max_image_tokens=1024)


@pytest.fixture
def host():
    with image_host() as host:
        yield host


def load(config, *sources, limit=4096, **flags):
    images = loader.ImageLoader(msgspec.structs.replace(config, **flags), limit)
    return asyncio.run(images.load([sources], Quota(is_limited=False), None, False))[0]


def test_the_golden_canvases_and_spans(config):
    tower, spans = load_model(config).tower, load_file(FOLDER / "golden.safetensors")
    for name, expected in GOLDEN["images"].items():
        canvas = draw((IMAGES / name).read_bytes(), config.vision)
        found = list(canvas.size), config.vision.num_tokens(canvas.size), hashlib.sha256(canvas.pixels).hexdigest()
        assert found == tuple(expected.values()), name
        pixels = torch.frombuffer(bytearray(canvas.pixels), dtype=torch.uint8).view(*reversed(canvas.size), 3)
        torch.testing.assert_close(tower.encode(pixels), spans[f"{name}.span"], rtol=0, atol=2e-5, msg=name)


@pytest.mark.parametrize(
    ("size", "canvas", "num_tokens"),
    [
        ((1, 1), (546, 546), 184),
        ((640, 480), (644, 490), 206),
        ((1024, 1024), (1036, 1036), 652),
        ((1920, 1080), (1708, 966), 968),
        ((4032, 3024), (1512, 1134), 1001),
        ((3024, 4032), (1134, 1512), 1010),
        ((1, 8000), (42, 21462), 1024),
        ((8000, 1), (42882, 42), 1024),
    ],
)
def test_canvases_at_the_released_sizes(released, size, canvas, num_tokens):
    assert released.canvas_for(Size(*size)) == canvas and released.num_tokens(Size(*canvas)) == num_tokens


@pytest.mark.parametrize("size", [(1, 1), (1, 8000), (8000, 1)])
def test_a_thin_image_stays_visible(config, size):
    assert bytes([255, 0, 0]) in draw(saved(Image.new("RGB", size, "red")), config.vision).pixels


def test_a_limit_on_the_ratio_stretches_a_wide_image(config):
    canvas = draw(Image.new("RGB", (900, 100), "red"), msgspec.structs.replace(config.vision, max_wh_ratio=2))
    assert canvas.size == (210, 112) and canvas.pixels == bytes([255, 0, 0]) * 210 * 112


@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation(config, orientation):
    exif = Image.Exif()
    exif[0x112] = orientation
    data = saved(Image.open(io.BytesIO(SMALL)), exif=exif)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert draw(data, config.vision) == draw(saved(upright.convert("RGB"), exif=b""), config.vision)


def test_formats_and_forms_give_one_canvas(config):
    image = Image.open(io.BytesIO(SMALL)).convert("RGB").quantize(64).convert("RGB")
    png, others = saved(image), {"save_all": True, "append_images": [ImageOps.invert(image)]}
    text = in_base64(png)
    forms = [
        *(png, image, saved(image, "WEBP", lossless=True), saved(image, "GIF", **others), saved(image, **others)),
        saved(image, exif=b"Exif\0\0not a directory"),
        *(text, text.rstrip("=").replace("+", "-").replace("/", "_"), f"{text[:76]}\r\n{text[76:]}\n"),
        *(f"data:image/jpeg;base64,{text}", f"DATA:;BASE64,{quote(text)}", f"data:image/png,{quote_from_bytes(png)}"),
    ]
    assert len(set(load(config, *forms))) == 1
    jpeg = IMAGES / "grey.jpg"
    assert len(set(load(config, in_base64(jpeg.name), str(jpeg), jpeg.as_uri()))) == 1


def test_equal_pixels_on_other_canvases_differ(config):
    wide, tall = load(config, *(Image.new("RGB", size) for size in ((168, 126), (126, 168))))
    assert wide.pixels == tall.pixels and wide.digest != tall.digest


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        (data_url(SMALL[:400]), "cannot be decoded"),
        (data_url(b"some text"), "is not a PNG, JPEG, WebP or GIF"),
        (data_url(b""), "is not a PNG"),
        (saved(Image.new("RGB", (4, 4)), "TIFF"), "is not a PNG"),
        (png_that_declares(20_000, 20_000), "too many pixels"),
        (png_that_declares(1, 2**20), "sides of at most"),
        ("data:image/png;base64,é", "base64 text is not valid"),
        ("cat.png", "is not an http, https, data or file URL"),
        ("/a\0b", "cannot be read"),
        ("http://", "not an http or https URL|not valid"),
        ("http://[", "not valid"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_image_is_named(config, source, problem):
    with pytest.raises(RequestError, match=rf"(?s)^image_data: image 2 .*({problem})"):
        load(config, SMALL, source)


def test_too_many_images_are_refused_before_any_is_decoded(config, monkeypatch):
    monkeypatch.setattr(loader, "draw", None)
    with pytest.raises(ContextOverflowError):
        load(config, *[SMALL] * 6, limit=100)
    with pytest.raises(RequestError, match="has 3 images, and a prompt may have 2"):
        load(config, *[SMALL] * 3, limit_mm_data_per_request={"image": 2})


def test_decoding_leaves_the_event_loop_free_and_takes_turns(config, monkeypatch):
    begun, may_end = [], threading.Event()
    monkeypatch.setattr(loader, "draw", lambda file, vision: begun.append(file) or may_end.wait(20))

    async def watch():
        images = loader.ImageLoader(config, 4096)
        loads = asyncio.gather(*(images.load([[SMALL]], Quota(is_limited=False), None, False) for _ in range(9)))
        while len(begun) < loader.NUM_THREADS:
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.05)
        num_begun = len(begun)
        may_end.set()
        return num_begun, await loads

    assert asyncio.run(watch()) == (loader.NUM_THREADS, [[[True]]] * 9)


def test_offline_requests_take_turns_to_download(config, monkeypatch):
    running, counts = set(), []

    async def download(url, config, charge, look_ups):
        running.add(url)
        counts.append(len(running))
        await asyncio.sleep(0.01)
        running.remove(url)
        return SMALL

    async def load_all(urls):
        images = loader.ImageLoader(config, 4096)
        return await asyncio.gather(*(images.load([[url]], Quota(is_limited=False), None, False) for url in urls))

    monkeypatch.setattr("finback.tokenizer.images.download.download", download)
    assert asyncio.run(load_all(f"http://images.invalid/{n}" for n in range(40))) == [[load(config, SMALL)]] * 40
    assert max(counts) == loader.OFFLINE_AT_ONCE


def test_names_are_looked_up_on_threads_of_their_own(config, host, monkeypatch):
    threads, plain = [], socket.getaddrinfo

    def look_up(name, *arguments):
        threads.append(threading.current_thread().name)
        return plain("127.0.0.1", *arguments)

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    url = f"http://localhost:{host.server_port}/file/small.png"
    assert load(config, url, allowed_media_domains=["localhost"]) == load(config, SMALL)
    assert threads == ["look-ups_0"]


def test_local_files_need_their_folder_listed(config, tmp_path):
    for name in ("open/a.png", "open-not/a.png"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_bytes(SMALL)
    (tmp_path / "open/link.png").symlink_to(tmp_path / "open-not/a.png")
    os.mkfifo(tmp_path / "open/pipe")
    listed = msgspec.structs.replace(config, allowed_local_media_paths=[str(tmp_path / "open")])
    assert read_local(f"{tmp_path}/open/a.png", listed, is_trusted=False) == SMALL
    outside = ["open-not/a.png", "open/../open-not/a.png", "open/%2e%2e/open-not/a.png", "open/link.png", "absent"]
    for rules, name in [(config, "open/a.png"), *((listed, name) for name in outside)]:
        with pytest.raises(ImageError, match="outside --allowed-local-media-paths"):
            read_local(f"file://{tmp_path}/{name}", rules, is_trusted=False)
    with pytest.raises(ImageError, match="is not a file"):
        read_local(f"{tmp_path}/open/pipe", listed, is_trusted=False)
    with pytest.raises(RequestError, match="--no-allow-local-media-files"):
        load(listed, f"{tmp_path}/open/a.png", allow_local_media_files=False)


def test_which_addresses_are_public():
    """Nothing is connected to."""
    private = """127.0.0.1 0.0.0.0 10.0.0.1 172.16.0.1 192.168.1.1 169.254.169.254 100.100.100.200 168.63.129.16
        224.0.0.1 255.255.255.255 2130706433 127.1 0177.0.0.1 :: ::1 fe80::1 fec0::1 fd00:ec2::254 ff02::1 ::127.0.0.1
        ::ffff:10.0.0.1 64:ff9b::a9fe:a9fe 2002:7f00:1::"""
    assert not list(filter(is_public, private.split()))
    assert all(map(is_public, ["8.8.8.8", "2606:4700::1111", "::ffff:8.8.8.8", "64:ff9b::808:808"]))


@pytest.mark.parametrize("name", ["127.0.0.1", "localhost"])
def test_a_private_host_sees_no_connection_unless_it_is_allowed(config, host, name):
    url = f"http://user:secret@{name}:{host.server_port}/file/small.png"
    for flags, problem in (({}, "no public address"), ({"allowed_media_domains": ["other"]}, "not among --allowed")):
        with pytest.raises(RequestError, match=problem) as caught:
            load(config, url, **flags)
        assert "secret" not in str(caught.value)
    assert host.num_connections == 0
    url = url.replace("localhost", "127.0.0.1")  # the mock has no IPv6 address
    assert load(config, url, **LISTED) == load(config, url, allow_private_media_hosts=True) == load(config, SMALL)


def test_each_redirect_is_checked(config, host, monkeypatch):
    assert load(config, f"{host.url}/hops/5", **LISTED)
    with image_host() as forbidden:
        with pytest.raises(RequestError, match="is on localhost, which is not among"):
            load(config, f"{host.url}/to/{quote(f'http://localhost:{forbidden.server_port}/changing', '')}", **LISTED)
        verdicts = iter([True])  # the first connection stands for a public host's
        monkeypatch.setattr("finback.tokenizer.images.download.is_public", lambda address: next(verdicts, False))
        with pytest.raises(RequestError, match="no public address"):
            load(config, f"{host.url}/to/{quote(f'{forbidden.url}/changing', '')}")
        assert forbidden.num_connections == 0 and not list(verdicts)


@pytest.mark.parametrize(
    ("path", "flags", "problem"),
    [
        ("hops/6", {}, "more than 5 redirects"),
        (f"to/{quote((IMAGES / 'small.png').as_uri(), '')}", {}, "not an http or https URL"),
        ("endless", {"media_url_max_file_size_mb": 1}, "larger than 1 MB"),
        ("slow", {"media_url_timeout": 0.2}, r"did not arrive within 0\.2 s"),
        ("absent", {}, "status 404"),
    ],
    ids=["hops", "to-file", "endless", "slow", "absent"],
)
def test_a_download_that_fails(config, host, path, flags, problem):
    with pytest.raises(RequestError, match=rf"image 1 \({host.url}.*{problem}"):
        load(config, f"{host.url}/{path}", **LISTED, **flags)


def tokenized(config, name, limit=4096, **fields):
    canvases = load(config, *(str(IMAGES / file) for file in CASES[name]["images"]))
    request = read_request({"input_ids": CASES[name]["prompt_ids"], **fields})
    return InputProcessor(config, None, limit).process(request, canvases=[canvases])[0].message


def test_truncation_leaves_no_image_in_part(config):
    cutting = msgspec.structs.replace(config, allow_auto_truncate=True)
    messages = [tokenized(cutting, "pair_ab", limit) for limit in (22, 23, 39, 40)]
    assert [(each.num_prompt_tokens, len(each.images)) for each in messages] == [(5, 0), (22, 1), (22, 1), (39, 2)]


def test_a_cache_salt_parts_the_encoded_images_too(config):
    assert tokenized(config, "one").images[0].digest != tokenized(config, "one", cache_salt="a").images[0].digest


@pytest.mark.parametrize("count", [0, 2])
def test_each_image_needs_one_placeholder(config, count):
    with pytest.raises(RequestError, match=f"one placeholder .* but has {count}"):
        expand(array("I", [0] + [PLACEHOLDER_ID] * count), load(config, SMALL), config.vision)


def test_the_cache_of_spans_drops_the_least_recently_used(config):
    class Tower:
        def passes(self, canvas):
            yield from [None] * (config.vision.num_hidden_layers - 1)
            yield torch.full((80, 128), float(canvas[0, 0, 0]))

    vectors = torch.zeros(1, 128)
    encoder = ImageEncoder(config.vision, Tower(), vectors)
    stage = StageLayout(StageShape(Stage.PREFILL, 1, 1), False, np.ones(1), np.arange(2))
    for number in [*range(CACHED_IMAGES), 0, CACHED_IMAGES, 0, 1]:
        image = requests.Image(0, 80, bytes([number]), 1, 1, bytes([number] * 3))
        other = msgspec.structs.replace(image, digest=b"other", pixels=bytes([99] * 3))
        ahead = (TowerLayers(other if number % 2 else image, 1),)  # the work on another is dropped
        encoder.prepare(SimpleNamespace(tower_layers=ahead, images=(ImageRows(0, 0, 5, 6, image),)), stage)
        assert vectors[0, 0] == number
    assert encoder.num_encoded == CACHED_IMAGES + 2


def test_language_model_only_loads_and_plans_no_tower(config):
    without = resolve_config(model_path=config.model_path, device="cpu", dtype="float32", disable_multimodal=True)
    assert load_model(without).tower is None and image_bytes(without) == 0
    assert reserved_bytes(config, 0) - reserved_bytes(without, 0) == image_bytes(config) > 0
    assert step_bytes(config)[1] - step_bytes(without)[1] == image_bytes(config)
    with pytest.raises(RequestError, match="--language-model-only"):
        load(without, SMALL)


def test_a_checkpoint_without_its_tower_names_the_way_out():
    settings = json.loads((FOLDER / "config.json").read_text())
    overrides = {key: settings[key] for key in ("vision_config", "image_token_id")}
    with pytest.raises(StartupError, match="pass --language-model-only"):
        load_model(resolve_config(model_path=TINY_V41, device="cpu", json_model_override_args=overrides))


if __name__ == "__main__":
    run_tests(__file__)
