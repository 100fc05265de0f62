"""Refuses `--enable-deterministic-inference` where the flags alone show that it could not keep its promise."""

from finback.config.server import Config
from finback.errors import StartupError


def check_determinism(config: Config) -> None:
    if not config.enable_deterministic_inference:
        return
    obstacles = {
        f"{config.model.architecture}: it serves DeepSeek's models alone": not config.model.traits.is_deepseek,
        "--device cpu or --dtype float32: PyTorch's sums depend on the batch": (
            config.device != "cuda" or config.dtype == "float32"
        ),
        "--enable-encoder-swa-bounded-replay: its output depends on the length of a prefix hit": (
            config.enable_encoder_swa_bounded_replay
        ),
        "--enable-eplb or --ep-num-redundant-experts: an expert's rank decides the order of a sum": (
            config.enable_eplb or config.ep_num_redundant_experts > 0
        ),
        "--pp-size: its check at start-up does not run on a pipeline": config.pp_size > 1,
    }
    for obstacle, is_met in obstacles.items():
        if is_met:
            raise StartupError(f"--enable-deterministic-inference does not work with {obstacle}")
