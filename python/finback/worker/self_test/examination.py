"""Loads the sample model and runs its steps under a `Comparison`."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import msgspec
import torch

from finback.config import Config
from finback.errors import StartupError
from finback.models.family import load
from finback.worker.ceilings import measure_ceilings
from finback.worker.device import is_out_of_memory, open_device
from finback.worker.providers import with_working_providers, without_providers
from finback.worker.runner import make_runner
from finback.worker.self_test.comparison import Comparison, Stop, first_line
from finback.worker.self_test.journal import Journal
from finback.worker.self_test.mega_moe import run_deep_gemm_alone
from finback.worker.self_test.sample import ECHOES, lone_rank
from finback.worker.self_test.steps import Steps, sample_under_masks
from finback.worker.self_test.supervision import JOURNAL, OPTIONS_FILE, Options
from finback.worker.self_test.weights import SampleWeights, survey_scales, survey_types

logger = logging.getLogger(__name__)


def examine_sample(config: Config, folder: str) -> None:
    """`config` is the sample's, and `folder` holds the options."""
    options = msgspec.json.decode(Path(folder, OPTIONS_FILE).read_bytes(), type=Options)
    with closing(Journal(folder, JOURNAL)) as journal, recording(journal):
        run_sample(config, options, open_device(config, options.rank), journal)


def run_sample(config: Config, options: Options, device: torch.device, journal: Journal) -> None:
    config = with_working_providers(without_providers(config, options.withdrawn, device), device)
    ceilings = measure_ceilings(device) if options.thorough else None
    ranks, steps = lone_rank(config), Steps(config)
    stored = options.checkpoint
    weights = SampleWeights(survey_scales(stored), survey_types(stored)) if stored else SampleWeights({})
    model, _ = load(config, weights, device, ranks)
    runner = make_runner(config, model, steps.capacity, device, ranks)
    comparison = Comparison(model, device, journal, options.bypassed, ECHOES, ceilings)
    with comparison.watching():
        for place, plan in steps.plans():
            comparison.place = place
            runner.launch(plan)
        comparison.place = "a step under a grammar"
        sample_under_masks(runner)
        if ranks.dispatches:
            comparison.place = "MegaMoE on one rank"
            run_deep_gemm_alone(model, config, device)


@contextmanager
def recording(journal: Journal) -> Iterator[None]:
    """Ends the journal with how the work ended."""
    journal.note(None)
    try:
        yield
    except Stop:
        journal.end(is_complete=False)
    except StartupError as error:
        journal.end(is_complete=False, problem=str(error))
    except Exception as error:
        if not is_out_of_memory(error):
            logger.exception("The comparison broke down")
        problem = "the device ran out of memory" if is_out_of_memory(error) else first_line(error)
        journal.end(is_complete=False, problem=problem)
    else:
        journal.end(is_complete=True)
