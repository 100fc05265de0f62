"""Compiles each new grammar in a process of its own before any worker does.

llguidance bounds most of its work, but a long chain of references overflows its stack, which no thread survives.
"""

import asyncio
import hashlib
import re
import resource
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

NUM_AT_ONCE = 4
NUM_REMEMBERED = 65_536
MAX_SECONDS = 10
MAX_BYTES = 2**31
STACK_BYTES = 2**20  # less than any thread of a worker has
SPECIAL_TOKEN = "<[256]>"  # the library's byte tokenizer has one here


class GrammarSandbox:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(NUM_AT_ONCE, "grammar-sandbox")
        self._passed: set[bytes] = set()

    async def problem(self, grammar: str) -> str:
        """Empty if the library survives the grammar. Whether it is valid is the workers' to say."""
        digest = hashlib.sha256(grammar.encode()).digest()
        if digest in self._passed:
            return ""
        if not (problem := await asyncio.wrap_future(self._threads.submit(_run, grammar))):
            if len(self._passed) >= NUM_REMEMBERED:
                self._passed.pop()
            self._passed.add(digest)
        return problem

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)


def _run(grammar: str) -> str:
    command = [sys.executable, "-P", __file__]
    try:
        child = subprocess.run(command, input=grammar.encode(), capture_output=True, timeout=MAX_SECONDS, check=False)
    except subprocess.TimeoutExpired:
        return f"it takes more than {MAX_SECONDS} s to compile"
    if child.returncode > 0:
        return child.stderr.decode(errors="replace").strip().rpartition("\n")[2] or "its trial compilation failed"
    return "it is too large or too deeply nested" if child.returncode else ""


def _main() -> None:
    import llguidance

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if resource.getrlimit(resource.RLIMIT_DATA)[1] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
    grammar, tokenizer = re.sub(r"<\[\d+\]>", SPECIAL_TOKEN, sys.stdin.read()), llguidance.LLTokenizer("byte")
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=lambda: llguidance.LLMatcher(tokenizer, grammar, log_level=0).compute_bitmask()).start()


if __name__ == "__main__":
    _main()
