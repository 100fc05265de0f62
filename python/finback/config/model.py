"""What every process needs to know of a model, read from its `config.json`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from finback.config.families import ARCHITECTURES, FAMILIES, Drafter, Family
from finback.config.files import read_json
from finback.config.flags import Count, Index
from finback.config.spellings import respell
from finback.config.values import explain
from finback.config.vision import MIN_SPAN, VisionConfig
from finback.errors import StartupError

Schema = TypeVar("Schema")


class ModelConfig(msgspec.Struct, frozen=True, kw_only=True):
    folder: str  # local; for a hub id, the snapshot with the config, tokenizer and weights
    architecture: str
    family: str
    settings: dict[str, Any]  # config.json as the releases spell it, with the overrides and `text_config` at the top
    vocab_size: int
    max_positions: int
    eos_token_ids: tuple[int, ...]
    window: int  # tokens of sliding-window state that resuming a sequence needs; 0 if there is no window pool
    history: int  # earlier token ids that a token's forward pass reads (n-grams)
    allows_decoder_replay: bool = False
    allows_encoder_replay: bool = False
    max_rewind: int | None = None  # the most of a request's newest tokens that can be withdrawn or run again
    min_page_size: int = 1  # a page holds whole compressed entries
    drafter: Drafter | None = None  # the kind that config.json describes
    dspark_block_size: int = 0
    sampling_defaults: dict[str, Any] = {}  # from generation_config.json, by sampling parameter

    @property
    def traits(self) -> Family:
        return FAMILIES[self.family]


class _Settings(msgspec.Struct):
    """The entries of `config.json` that matter outside the worker."""

    vocab_size: Count
    max_position_embeddings: Count
    eos_token_id: int | list[int] | None = None


class _DrafterSettings(msgspec.Struct):
    num_nextn_predict_layers: Index | None = None
    dspark_block_size: Index | None = None


class _GenerationSettings(msgspec.Struct):
    eos_token_id: int | list[int] | None = None
    temperature: Annotated[float, msgspec.Meta(ge=0)] | None = None
    top_p: Annotated[float, msgspec.Meta(gt=0, le=1)] | None = None
    top_k: Annotated[int, msgspec.Meta(ge=-1)] | None = None
    min_p: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, msgspec.Meta(gt=0, le=2)] | None = None


def read_model_config(folder: Path, overrides: dict[str, Any]) -> ModelConfig:
    path, generation_path = folder / "config.json", folder / "generation_config.json"
    if not path.exists():
        raise StartupError(f"{folder} has no config.json; give --model-path a checkpoint in Hugging Face format")
    stored, changes = _flatten(read_json(path), path), _flatten(overrides, "--json-model-override-args")
    source = f"{path} with --json-model-override-args" if overrides else path
    architecture = _architecture(stored | changes, source)
    settings = _respelled(stored, architecture, {}, path)
    settings |= _respelled(changes, architecture, settings, "--json-model-override-args")
    common = _check(settings, _Settings, source)
    generation = _check(read_json(generation_path), _GenerationSettings, generation_path)
    eos_ids = dict.fromkeys(_as_list(common.eos_token_id) + _as_list(generation.eos_token_id))
    with _naming_faults(source):
        state = FAMILIES[ARCHITECTURES[architecture]].request_state(settings)
    model = ModelConfig(
        folder=str(folder),
        architecture=architecture,
        family=ARCHITECTURES[architecture],
        settings=settings,
        vocab_size=common.vocab_size,
        max_positions=common.max_position_embeddings,
        eos_token_ids=tuple(token for token in eos_ids if 0 <= token < common.vocab_size),
        sampling_defaults=_sampling_defaults(generation),
        **state._asdict(),
    )
    return _with_drafter(model, _check(settings, _DrafterSettings, source)) if model.traits.drafters else model


def read_vision_config(model: ModelConfig) -> VisionConfig | None:
    """None for a model of text alone."""
    if not model.traits.sees_images or not isinstance(stored := model.settings.get("vision_config"), dict):
        return None
    settings = stored | {"image_token_id": model.settings.get("image_token_id")}
    vision = _check(settings, VisionConfig, "the vision_config of config.json (--language-model-only leaves it unread)")
    if vision.image_token_id >= model.vocab_size:
        raise StartupError("image_token_id in config.json is outside the vocabulary; correct it")
    if model.history > MIN_SPAN:
        raise StartupError("this model's n-grams could reach across a whole image; pass --language-model-only")
    return vision


def _with_drafter(model: ModelConfig, settings: _DrafterSettings) -> ModelConfig:
    if settings.dspark_block_size and "dspark" in model.traits.drafters:
        return msgspec.structs.replace(model, drafter="dspark", dspark_block_size=settings.dspark_block_size)
    if settings.num_nextn_predict_layers and "mtp" in model.traits.drafters:
        return msgspec.structs.replace(model, drafter="mtp")
    return model


def _flatten(settings: dict[str, Any], source: Path | str) -> dict[str, Any]:
    top = dict(settings)
    nested = top.pop("text_config", None) or {}
    if not isinstance(nested, dict):
        raise StartupError(f"text_config in {source} is not a JSON object; correct it")
    # Transformers writes `"architectures": null` and the like into a nested config.
    return top | {key: value for key, value in nested.items() if value is not None or key not in top}


def _respelled(given: dict[str, Any], architecture: str, beneath: dict[str, Any], source: Path | str) -> dict[str, Any]:
    """The file and the overrides are translated apart, so that an override takes effect in either spelling."""
    try:
        return respell(given, ARCHITECTURES[architecture], beneath)
    except ValueError as error:
        raise StartupError(f"{source} does not describe a model that can be served: {error}; correct it") from None


def _architecture(settings: dict[str, Any], source: Path | str) -> str:
    names = settings.get("architectures")
    name = str(names[0]) if isinstance(names, list) and names else None
    if name is None or name not in ARCHITECTURES:
        cause = f"unknown architecture {name} in {source}" if name else f"{source} has no list of architectures"
        raise StartupError(f"{cause}; use a checkpoint of {', '.join(ARCHITECTURES)}")
    return name


def _check(settings: dict[str, Any], schema: type[Schema], source: Path | str) -> Schema:
    with _naming_faults(source):
        return msgspec.convert(settings, schema)


@contextmanager
def _naming_faults(source: Path | str) -> Iterator[None]:
    try:
        yield
    except msgspec.ValidationError as error:
        name, problem = explain(error)
        raise StartupError(f"{name} in {source}: {problem}; correct it") from None


def _as_list(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else ids or []


def _sampling_defaults(generation: _GenerationSettings) -> dict[str, Any]:
    stored = msgspec.structs.asdict(generation) | {"eos_token_id": None, "top_k": generation.top_k or None}
    return {name: value for name, value in stored.items() if value is not None}
