"""The tiny V4 and V4.1 checkpoints, rewritten in the other formats that they are released in."""

import json
import re
import shutil
import zlib
from pathlib import Path

import torch
from safetensors.torch import save_file

from finback_kernels.formats import Format, Records, from_e2m1
from support.checkpoints import read_tensors, unquantized

E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
NVFP4_SETTINGS = {
    "moe_quant_algo": "NVFP4",
    "quant_algo": "MIXED_PRECISION",
    "group_size": 16,
    "kv_cache_quant_algo": None,
    "quantized_layers": {"layers.0.ffn.experts": {"quant_algo": "NVFP4", "group_size": 16}},
    "ignore": ["*.attn.*", "*.ffn.shared_experts.*", "head"],
    "producer": {"name": "modelopt"},
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 16}}},
}


def stems(tensors, pattern):
    return [name.removesuffix(".weight") for name in tensors if re.fullmatch(rf"{pattern}\.weight", name)]


def expert_stems(tensors, below="layers|mtp"):
    return stems(tensors, rf"({below})\.\d+\.ffn\.experts\.\d+\.w[123]")


def nvfp4_values(tensors, stem):
    scales = tensors[f"{stem}.weight_scale"].float().repeat_interleave(16, 1)
    return from_e2m1(tensors[f"{stem}.weight"]) * scales * tensors[f"{stem}.weight_scale_2"]


def cast(tensors, formats, below="layers"):
    """To NVFP4 with the same values. Global scales differ from matrix to matrix, `w1`'s from `w3`'s too."""
    formats |= NVFP4_SETTINGS
    for stem in expert_stems(tensors, below):
        scales = tensors.pop(f"{stem}.scale").float()
        global_scale = scales.max() / 2 ** (8 - zlib.crc32(stem.encode()) % 3)
        tensors[f"{stem}.weight"] = tensors[f"{stem}.weight"].view(torch.uint8)
        tensors[f"{stem}.weight_scale"] = (scales / global_scale).repeat_interleave(2, 1).to(E4M3)
        tensors[f"{stem}.weight_scale_2"], tensors[f"{stem}.input_scale"] = global_scale, torch.tensor(0.37)


def cast_with_drafter(tensors, formats):
    cast(tensors, formats, "layers|mtp")


def requantize(tensors, formats):
    """To NVFP4 with other values: block scales take every code from 2^-9 to 448, and global scales any size."""
    cast_with_drafter(tensors, formats)
    random = torch.Generator().manual_seed(0)
    for stem in expert_stems(tensors):
        shape = tensors[f"{stem}.weight_scale"].shape
        tensors[f"{stem}.weight_scale"] = torch.randint(1, 127, shape, generator=random).byte().view(E4M3)
        tensors[f"{stem}.weight_scale_2"] *= 1 + torch.rand((), generator=random)


def requantize_closely(tensors, formats):
    """As ModelOpt does: each block's largest value becomes 6. The model stays near its source, and so do its errors."""
    cast_with_drafter(tensors, formats)
    for stem in expert_stems(tensors):
        values = nvfp4_values(tensors, stem)
        global_scale = values.abs().max() / (6 * 448)
        codes, scales = Format.Q4C.encode(values / global_scale)
        tensors[f"{stem}.weight"], tensors[f"{stem}.weight_scale"] = codes, scales.view(E4M3)
        tensors[f"{stem}.weight_scale_2"] = global_scale


def mxfp4_tables(tensors, formats):
    formats |= {"engram_embed_quant": "mxfp4", "engram_embed_block_size": 32, "engram_embed_scale_dtype": "ue8m0"}
    for stem in stems(tensors, r".*\.engram\.embed"):
        stored = Records(*(tensors[f"{stem}.{part}"].view(torch.uint8) for part in ("weight", "scale")))
        codes, scales = Format.Q4I.encode(Format.Q8.decode(stored))
        tensors[f"{stem}.weight"], tensors[f"{stem}.scale"] = codes, scales.view(E8M0)


def fp8_experts(tensors, formats):
    """With the same values, in the blocks of the other linear layers."""
    formats["expert_dtype"], block = "fp8", formats["weight_block_size"][0]
    for stem in expert_stems(tensors):
        scales = tensors[f"{stem}.scale"].float().repeat_interleave(32, 1)
        values = from_e2m1(tensors[f"{stem}.weight"].view(torch.uint8)) * scales
        tops = torch.nn.functional.max_pool2d(scales[None], block, ceil_mode=True)[0] / 64
        spread = tops.repeat_interleave(block, 0).repeat_interleave(block, 1)[: len(values), : values.shape[1]]
        tensors[f"{stem}.weight"], tensors[f"{stem}.scale"] = (values / spread).to(E4M3), tops.to(E8M0)


def repack(tensors, formats):
    """FP8 experts of which the config says nothing, float32 scales throughout, and `wo_a` multiplied out."""
    fp8_experts(tensors, dict(formats))
    for stem in stems(tensors, r".*\.wo_a"):
        tensors |= unquantized({name: tensors.pop(name) for name in (f"{stem}.weight", f"{stem}.scale")})
    for stem in stems(tensors, r"(?!.*engram\.embed).*"):
        if f"{stem}.scale" in tensors:
            tensors[f"{stem}.scale"] = tensors[f"{stem}.scale"].float()


def convert(source, folder, *edits):
    """Each edit changes the tensors and `quantization_config` in place. The index's size is wrong on purpose."""
    ignored = shutil.ignore_patterns("*.safetensors*")
    shutil.copytree(source, folder, ignore=ignored, copy_function=shutil.copyfile, dirs_exist_ok=True)
    tensors, settings = read_tensors(source), json.loads(Path(source, "config.json").read_text())
    for edit in edits:
        edit(tensors, settings["quantization_config"])
    save_file(tensors, Path(folder, "model.safetensors"))
    index = {"metadata": {"total_size": 1}, "weight_map": dict.fromkeys(tensors, "model.safetensors")}
    Path(folder, "model.safetensors.index.json").write_text(json.dumps(index))
    Path(folder, "config.json").write_text(json.dumps(settings))
    return str(folder)
