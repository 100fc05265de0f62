"""Keeps a fixed number of a batch's requests open, and writes each result as it comes."""

import asyncio
import logging
from collections.abc import Iterator
from dataclasses import dataclass

from tqdm import tqdm

from finback.batch.input_file import Line
from finback.batch.output_file import OutputFile
from finback.batch.progress import Progress
from finback.entrypoints.submission import Submitter
from finback.errors import RequestError, ServingError
from finback.tokenizer.manager import TokenizerManager

logger = logging.getLogger(__name__)

SUBMITTERS = {
    "/v1/chat/completions": Submitter.chat_completion,
    "/v1/completions": Submitter.completion,
    "/v1/responses": Submitter.response,
}
UNAVAILABLE = 503  # no fault of the line's, which is left for the next run


@dataclass(frozen=True)
class Runner:
    manager: TokenizerManager
    progress: Progress
    output: OutputFile

    async def run(self, concurrency: int) -> None:
        progress = self.progress
        lines = progress.lines_left()
        with tqdm(total=progress.num_lines, initial=progress.num_done, unit="line", dynamic_ncols=True) as bar:
            try:
                async with asyncio.TaskGroup() as group:
                    for _ in range(min(concurrency, progress.num_lines - progress.num_done)):
                        group.create_task(self._work(lines, bar))
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None

    async def _work(self, lines: Iterator[Line], bar: tqdm) -> None:
        for line in lines:
            if failure := await self._try(line):
                self.output.write_failure(line, failure)
            self.progress.count(has_failed=failure is not None)
            bar.set_postfix_str(f"{self.progress.num_failed} failed", refresh=False)
            bar.update()
            await asyncio.sleep(0)  # a run of bad lines awaits nothing else

    async def _try(self, line: Line) -> RequestError | ServingError | None:
        """Writes the line's reply, or returns what is wrong with it."""
        try:
            request = line.request()
            self.progress.check_unique(line, request.custom_id)
            submitter = Submitter(self.manager, len(line.data), is_limited=True)
            reply = await submitter.reply(await SUBMITTERS[request.url](submitter, request.body))
        except RequestError as error:
            return error
        except ServingError as error:
            if error.status_code == UNAVAILABLE:
                raise ServingError(f"{error}; the same command resumes the batch") from None
            return error
        except Exception as error:  # or no run would get past this line
            logger.exception("Line %d failed", line.number)
            return ServingError(f"{type(error).__name__} in finback; its log has more", 500)
        self.output.write_reply(line, request.custom_id, reply)
        return None
