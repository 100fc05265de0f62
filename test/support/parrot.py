"""A stand-in for the scheduler and the worker, whose output is the prompt over and over.

It lets a test of the text side choose the output tokens, and starts in a moment. `python -m support.parrot FLAGS`
is a server that uses it. A request with the fields of `say` gets those tokens instead.
"""

import ast
import os
import sys
from pathlib import Path

import msgspec
import zmq

from finback.messages import requests
from finback.messages.child import start_child
from finback.messages.frontends import Frontends

MODULES = {"scheduler": "support.parrot"}
COMMAND = (sys.executable, "-m", "support.parrot")
ENV = {**os.environ, "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])}
CACHE_TOKENS = 3000
MAX_REQUESTS = 64
LONG_MODEL = '{"max_position_embeddings": 1048576, "vocab_size": 1024}'
LONG_CONTEXT = ("--json-model-override-args", LONG_MODEL, "--max-total-tokens", 1048576)
# What `/v1/loads` reads of an attention group.
NO_LOAD = {
    **dict.fromkeys(("dp_rank", "num_running_reqs", "num_waiting_reqs", "num_retracted_reqs"), 0),
    **dict.fromkeys(("num_waiting_tokens", "num_unplanned_tokens"), 0),
    "effective_max_running_requests_per_dp": MAX_REQUESTS,
    "num_tokens": {"prefill_cache": 0, "prefill_compute": 0},
    "pools": {name: {"size": 1, "free": 1, "evictable": 0} for name in ("main", "window")},
    "memory_usage": dict.fromkeys(("weight_bytes", "kvcache_bytes", "graph_bytes"), 0),
}


def logprob(position):
    return -position / 8


def say(token_ids):
    return {"cache_salt": f"say {list(token_ids)}"}


def _script(request):
    salt = ast.literal_eval(request.cache_salt)[0] if request.cache_salt.startswith("(") else request.cache_salt
    return ast.literal_eval(salt.removeprefix("say ")) if salt.startswith("say ") else request.prompt_ids()


def _compute_block(position, token_id, logprob_params):
    top = [(token_id + rank) % 1000 for rank in range(logprob_params.num_top)]
    top_logprobs = [logprob(position) - rank for rank in range(logprob_params.num_top)]
    return requests.Logprobs(logprob(position), top, top_logprobs, [-float(id_) for id_ in logprob_params.token_ids])


def _outputs(request):
    prompt, sampling, logprob_params = request.prompt_ids(), request.sampling, request.logprob_params
    script, prompt_logprobs = _script(request), None
    if logprob_params and logprob_params.prompt_from:
        prompt_logprobs = [
            _compute_block(at, prompt[at], logprob_params) for at in range(logprob_params.prompt_from, len(prompt))
        ]
    if sampling.max_new_tokens == 0:
        yield requests.Output(request.key, [], 0, 0, None, prompt_logprobs, requests.Finish("length"))
    for count in range(sampling.max_new_tokens):
        token_id = script[count % len(script)]
        entries = [_compute_block(len(prompt) + count, token_id, logprob_params)] if logprob_params else None
        kind = "stop" if token_id in sampling.stop_token_ids else "length" * (count + 1 == sampling.max_new_tokens)
        finish = requests.Finish(kind) if kind else None
        yield requests.Output(request.key, [token_id], 0, 0, entries, None if count else prompt_logprobs, finish)


def _problem(grammar):
    """A valid grammar is then not followed."""
    import llguidance

    return llguidance.LLMatcher.validate_grammar(grammar)


def _ended(key, *finish):
    return requests.Output(key, [], 0, 0, finish=requests.Finish("abort", *finish))


def _schedule():
    config, folder = start_child("parrot")
    link, poller = Frontends(zmq.Context(), folder), zmq.Poller()
    link.register(poller)
    num_cache_tokens = config.max_total_tokens or CACHE_TOKENS
    link.send(requests.Ready(num_cache_tokens, min(config.context_length, num_cache_tokens), MAX_REQUESTS))
    running, last, num_tokens, arrivals = {}, None, 0, []
    while True:
        poller.poll(2 if running else None)
        outputs = []
        messages = link.drain()
        if count := sum(isinstance(message, requests.Generate) for message in messages):
            arrivals.append(count)
        for message in messages:
            match message:
                case requests.Generate(key) if len(running) == MAX_REQUESTS:
                    outputs.append(_ended(key, "the queue is full", 503))
                case requests.Generate(key):
                    running[key], last = _outputs(message), message
                case requests.Abort(keys):
                    outputs += [_ended(key, "aborted") for key in keys if running.pop(key, None)]
                case requests.FlushCache(key):
                    link.send(requests.Reply(key, {"flushed": not running}))
                case requests.GetProgress(key):
                    link.send(requests.Reply(key, {"num_requests": [len(running)], "num_steps": [num_tokens]}))
                case requests.Compile(key, grammar):
                    link.send(requests.Reply(key, {"problem": _problem(grammar)}))
                case requests.StartProfile(key=key) | requests.StopProfile(key=key):
                    link.send(requests.Reply(key, {"ranks": [{"problem": "", "path": "trace.json"}]}))
                case requests.Control(key):
                    link.send(requests.Reply(key, {"problem": "", "num_paused_requests": 0, "ranks": []}))
                case requests.GetState(key):
                    shown = last and msgspec.to_builtins(last) | {"input_ids": last.prompt_ids()}
                    state = {"running": len(running), "last": shown, "tokens": num_tokens, "arrivals": arrivals}
                    process = {"state_age_seconds": 0.0, "scheduler": {"start_time": 0.0}}
                    link.send(requests.Reply(key, {"internal_states": [NO_LOAD | state], **process}))
        num_tokens += len(running)
        outputs += [next(steps) for steps in running.values()]
        for output in outputs:
            if output.finish:
                running.pop(output.key, None)
        if outputs:
            link.send(requests.Outputs(outputs))


def _serve():
    from finback.entrypoints import cli
    from finback.tokenizer import children

    children.MODULES = MODULES
    sys.exit(cli.serve(sys.argv[1:]))


if __name__ == "__main__":
    _serve() if sys.argv[1].startswith("--") else _schedule()
