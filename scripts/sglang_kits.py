"""Runs the test kits in SGLang's wheel against a finback server. See docs/testing.md.

    pip download sglang==1.0.1 --no-deps --only-binary :all: --python-version 3.12
    python scripts/sglang_kits.py sglang-1.0.1-*.whl [--suite NAME] [-k PATTERN] [-- SERVER FLAGS]

Only the wheel's test code is imported, from the wheel itself, so neither SGLang nor its dependencies are installed.
"""

import argparse
import importlib
import importlib.machinery
import io
import re
import sys
import unittest
import zipfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import openai
from transformers import AutoTokenizer

sys.path.insert(0, str(Path(__file__).parents[1] / "test"))
from support.server import TINY_V41, Server, launch_server

HELPERS = ("sglang.test.test_utils", "sglang.test.server_fixtures.spec_eagle_fixture")
THINKING_TEMPLATE = "{{ bos_token }}<｜User｜>{{ messages[0].content }}<｜Assistant｜><think>"  # V4 ships none
FLAGS = "--dtype float32 --max-total-tokens 65536 --max-running-requests 32"  # on a CPU, float32 is the faster
LARGE_IDS = "test_logprob_mixed|test_radix_attention"
FIXTURE_METHODS = ("send_request", "send_requests_abort", "run_decode")


class Suite(NamedTuple):
    model: str
    flags: str
    kits: dict[str, str]  # a module of `sglang.test.kits` -> its classes
    pattern: str = ""  # of the tests to run
    num_at_once: int = 1


SUITES = {
    # These need a model that knows English.
    "language": Suite(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "--chunked-prefill-size 512",
        {
            "basic_api_contract_kit": "BasicAPIContractMixin",
            "basic_decode_correctness_kit": "BasicDecodeCorrectnessMixin",
            "basic_scheduler_stress_kit": "BasicSchedulerStressMixin",
            "anthropic_messages_kit": "AnthropicMessagesMixin",
            "json_constrained_kit": "JSONConstrainedMixin",
            "json_mode_kit": "JSONModeMixin",
            "ebnf_constrained_kit": "EBNFConstrainedMixin",
            "regex_constrained_kit": "RegexConstrainedMixin",
            "matched_stop_kit": "MatchedStopMixin",
            "sampling_penalty_kit": "PenalizedEOSMixin",
            "abort_timeout_kit": "AbortAllMixin",
        },
    ),
    # These need a drafter, or a model that thinks.
    "deepseek": Suite(
        TINY_V41,
        '--speculative-algorithm DSPARK --default-chat-template-kwargs {"thinking":true}',
        {
            "sampling_penalty_kit": "PenalizedEOSMixin",
            "reasoning_kit": "ReasoningTokenUsageMixin SeparateReasoningMixin",
            "spec_server_kits": "SpecCorrectnessKit SpecLogprobKit SpecPenaltyKit SpecFeatureKit SpecGrammarKit",
        },
        pattern=f"^(?!.*({LARGE_IDS}))",
        num_at_once=32,
    ),
    # These send ids beyond the tiny model's vocabulary.
    "vocabulary": Suite(
        TINY_V41,
        '--speculative-algorithm DSPARK --load-format dummy --json-model-override-args {"vocab_size":32000}',
        {"spec_server_kits": "SpecLogprobKit SpecFeatureKit"},
        pattern=LARGE_IDS,
    ),
}
# Why the tests that match may fail with the suites' own models. Any other failure makes the exit status 1.
EXCUSES = {
    "test_(ascii_ratio|basic_math|color_completion|concurrent_requests)": "the small model does not know the answer",
    "test_json_(generate|openai|mode)|test_mix_json": "the small model writes on until its tokens run out",
    "test_count_tokens_with_system": "the small model's template has a longer system prompt of its own",
    "test_acc_length": "the tiny model's drafter is random",
    "SpecGrammarKit": "the tiny model is random, and writes on until its tokens run out",
    "reasoning_(true|tokens_thinking|tokens_generate)|test_constrained_decoding": "the tiny model thinks on",
}
NO_SERVER = "test_tool_result_image_content_conversion"  # it calls SGLang's own classes and sends nothing


class Absent:
    """Stands for a part of SGLang's runtime. Importing may touch it, but a test that calls it fails."""

    def __init__(self, name: str, importer: "WheelImporter") -> None:
        self._name = name
        self._importer = importer

    def __getattr__(self, name: str) -> "Absent":
        if name.startswith("__"):
            raise AttributeError(name)
        return Absent(f"{self._name}.{name}", self._importer)

    def __call__(self, *arguments: Any, **named: Any) -> None:
        if not self._importer.is_importing:
            raise RuntimeError(f"the test needs {self._name}, which is part of SGLang's runtime")


class WheelImporter:
    """Gives the kits and their helpers from the wheel, and stand-ins for all else in `sglang`."""

    def __init__(self, wheel: Path) -> None:
        self._wheel = zipfile.ZipFile(wheel)
        self.is_importing = True

    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        is_ours = name.partition(".")[0] == "sglang"
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_ours else None  # type: ignore[arg-type]

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        if name.startswith("sglang.test.kits.") or name in HELPERS:
            path = name.replace(".", "/") + ".py"
            exec(compile(self._wheel.read(path), path, "exec"), vars(module))
        else:
            vars(module)["__getattr__"] = Absent(name, self).__getattr__


def settings(server: Server, model: str) -> dict[str, Any]:
    """What the kits expect of the class that they are mixed into."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = tokenizer.chat_template or THINKING_TEMPLATE
    fixture = vars(importlib.import_module(HELPERS[1]).SpecEagleServerBase)
    return {name: fixture[name] for name in FIXTURE_METHODS} | {
        "base_url": server.url,
        "process": server.process,
        "model": model,
        "api_key": "none",
        "client": openai.OpenAI(base_url=server.url + "/v1", api_key="none"),
        "tokenizer": tokenizer,
        "think_end_token_id": tokenizer.convert_tokens_to_ids("</think>"),
        "abort_all_max_new_tokens": 2000,  # within these models' contexts
        "radix_num_nodes": 8,
    }


def cases(kits: list[type], attributes: dict[str, Any], *patterns: str) -> Iterator[unittest.TestCase]:
    for kit in kits:
        case: Any = type(kit.__name__, (kit, unittest.TestCase), attributes)
        names = unittest.defaultTestLoader.getTestCaseNames(case)
        names = [name for name in names if name != NO_SERVER]
        yield from (case(name) for name in names if all(re.search(each, f"{kit.__name__}.{name}") for each in patterns))


def run(excuses: dict[str, str], case: unittest.TestCase) -> str:
    """Prints and returns the outcome."""
    name, result = ".".join(case.id().split(".")[-2:]), unittest.TestResult()
    case.run(result)
    problems = [text for _, text in result.errors + result.failures]
    excuse = next((text for pattern, text in excuses.items() if re.search(pattern, name)), None)
    outcome = ("excused" if excuse else "FAILED") if problems else "skipped" if result.skipped else "passed"
    detail = {"excused": excuse, "FAILED": "\n" + "".join(problems[:3])}.get(outcome)
    print(f"{outcome:8}{name}{f': {detail}' if detail else ''}", file=sys.__stdout__, flush=True)
    return outcome


def main() -> int:
    own = sys.argv[1 : sys.argv.index("--")] if "--" in sys.argv else sys.argv[1:]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("wheel", type=Path)
    parser.add_argument("--suite", choices=SUITES, help="default: each in turn")
    parser.add_argument("--model", help="serve this model, not the suite's small one; with --suite")
    parser.add_argument("-k", default="", metavar="PATTERN", help="only the tests whose Kit.name holds this pattern")
    arguments, flags = parser.parse_args(own), sys.argv[len(own) + 2 :]
    importer = WheelImporter(arguments.wheel)
    sys.meta_path.insert(0, importer)
    suites = [SUITES[arguments.suite]] if arguments.suite else list(SUITES.values())
    modules = {name: importlib.import_module(f"sglang.test.kits.{name}") for suite in suites for name in suite.kits}
    importlib.import_module(HELPERS[1])
    importer.is_importing = False
    outcomes: list[str] = []
    for suite in suites:
        kits = [vars(modules[module])[name] for module, names in suite.kits.items() for name in names.split()]
        model = arguments.model or suite.model
        threads, quiet = ThreadPoolExecutor(suite.num_at_once), redirect_stdout(io.StringIO())
        with threads, quiet, launch_server(model, *FLAGS.split(), *suite.flags.split(), *flags) as server:
            outcomes += threads.map(
                partial(run, {} if arguments.model else EXCUSES),
                cases(kits, settings(server, model), suite.pattern, arguments.k),
            )
    print(", ".join(f"{outcomes.count(kind)} {kind}" for kind in sorted(set(outcomes))) or "no test matched")
    return int("FAILED" in outcomes or not outcomes)


if __name__ == "__main__":
    sys.exit(main())
