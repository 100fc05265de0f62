"""One rank's stages: its card, the self-test, the links, and then the model's own weights."""

import logging
from contextlib import closing
from pathlib import Path

import msgspec
import torch

from finback.config import Config
from finback.config.layout import RankInfo
from finback.doctor.findings import REQUEST_FILE, Findings, Request
from finback.doctor.layers import compare_layers
from finback.doctor.prompts import Prompts, with_room_for_prompts
from finback.parallel.collectives import wait_for_all
from finback.parallel.rendezvous import join_ranks
from finback.worker.device import describe_card, open_device
from finback.worker.precompile.start_up import precompile
from finback.worker.providers import agree_on_libraries, slow_matrices, with_working_providers, without_providers
from finback.worker.runner import make_runner
from finback.worker.self_test.examination import recording
from finback.worker.self_test.journal import Journal
from finback.worker.self_test.start_up import agree_on_providers, runs_kernels, verdict_on
from finback.worker.self_test.supervision import Options
from finback.worker.worker import load_model

logger = logging.getLogger(__name__)


def examine_rank(config: Config, folder: str, rank: int) -> None:
    request = msgspec.json.decode(Path(folder, REQUEST_FILE).read_bytes(), type=Request)
    torch.set_num_threads(max(torch.get_num_threads() // config.ranks_per_node, 1))
    with closing(Journal(folder, str(rank))) as journal, recording(journal):
        device = open_device(config, rank)
        found = Findings(describe_card(device), runs_kernels(device))
        found.save(folder, rank)

        if found.has_kernels and not config.disable_self_test:
            precompile(config, device)
            found.verdict, _ = verdict_on(config, Options(rank, thorough=True), device, request.time)
            without_providers(config, found.verdict.withdrawn, device)
        found.is_self_testing = False
        found.save(folder, rank)

        config = with_room_for_prompts(with_working_providers(config, device))
        ranks = join_ranks(config, folder, RankInfo.of(config, rank), device)
        agree_on_libraries(ranks.server, device)
        config, found.links = agree_on_providers(config, found.verdict, ranks.server, device), ranks.links
        found.save(folder, rank)

        if found.has_kernels and request.compares_layers:
            model = load_model(config, ranks)
            found.links, found.slow_matrices = ranks.links, slow_matrices(model)
            found.save(folder, rank)
            if ranks.node.rank == 0:
                logger.info("Comparing the kernels with their twins on the model's weights")
            prompts = Prompts(config, request.prompt, ranks.dp.rank)
            runner = make_runner(config, model, prompts.capacity, device, ranks)
            unserved = found.verdict.unserved if found.verdict else {}
            found.sublayers = compare_layers(runner, prompts, journal, unserved)
            found.save(folder, rank)
        wait_for_all(ranks.server)
