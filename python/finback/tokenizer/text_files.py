"""Keeps the tokenizer's files as they were at start-up, so that a process that starts later encodes the same way."""

import shutil
from pathlib import Path

from msgspec.structs import replace

from finback.config import Config

NAMES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
GIVEN_TEMPLATE = "given_template.jinja"


def keep_text_files(config: Config, folder: str) -> None:
    if config.skip_tokenizer_init:
        return
    sources = {name: Path(config.tokenizer_folder, name) for name in NAMES}
    if config.chat_template:
        sources[GIVEN_TEMPLATE] = Path(config.chat_template).expanduser()
    for name, source in sources.items():
        if source.is_file():  # if not, and it is needed, its reader says so
            shutil.copyfile(source, Path(folder, name))


def with_kept_text_files(config: Config, folder: str) -> Config:
    template = config.chat_template and str(Path(folder, GIVEN_TEMPLATE))
    return replace(config, tokenizer_folder=folder, chat_template=template)
