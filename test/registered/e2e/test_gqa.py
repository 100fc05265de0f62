"""The GQA architectures through `Engine`, against transformers."""

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

import finback
from support import parrot
from support.gqa import SIZES, random_ids, random_model, reference_logits
from support.register import register_cpu_ci, register_cuda_ci, run_tests
from support.server import TINY_V41, launch_server

register_cpu_ci(est_time=15)
register_cuda_ci(est_time=60)

RELEASED = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    pytest.param("ibm-granite/granite-3.1-1b-a400m-instruct", marks=pytest.mark.slow),
]
TEXTS = ["The capital of France is", "def fibonacci(n):\n    # Returns the n-th Fibonacci number, counting from 0.\n"]
PROMPTS = [random_ids(length, seed=length) for length in (1, 37, 150)]


def generate(engine, prompts, num_tokens):
    sampling = {"temperature": 0, "max_new_tokens": num_tokens, "ignore_eos": True}
    replies = engine.generate(input_ids=prompts, sampling_params=sampling, return_logprob=True, logprob_start_len=0)
    assert [len(reply["output_ids"]) for reply in replies] == [num_tokens] * len(prompts)
    return replies


def compare(reference, prompt, reply):
    """The reference's greedy choice at each step of the reply, and the error of every logprob in it."""
    ids, meta = prompt + reply["output_ids"], reply["meta_info"]
    logprobs = reference_logits(reference, ids[:-1]).log_softmax(-1)
    reported = torch.tensor([entry[0] for entry in meta["input_token_logprobs"][1:] + meta["output_token_logprobs"]])
    return logprobs[len(prompt) - 1 :].argmax(-1).tolist(), (reported - logprobs[range(len(reported)), ids[1:]]).abs()


def assert_exact(reference, prompts, replies):
    for prompt, reply in zip(prompts, replies, strict=True):
        greedy, errors = compare(reference, prompt, reply)
        assert reply["output_ids"] == greedy
        assert errors.max() < 3e-4


@pytest.mark.parametrize("name", RELEASED)
def test_released_checkpoints_give_the_greedy_ids_of_transformers(name):
    try:
        folder = snapshot_download(name, allow_patterns=["*.json", "*.jinja", "*.safetensors"])
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        pytest.skip(f"the hub cannot be reached for {name}: {error}")
    prompts = transformers.AutoTokenizer.from_pretrained(folder)(TEXTS).input_ids
    flags = {"device": "cpu", "dtype": "float32", "chunked_prefill_size": 16, "max_total_tokens": 512}
    with finback.Engine(model_path=name, **flags) as engine:
        replies = generate(engine, prompts, 16)
    assert "Paris" in replies[0]["text"]
    assert_exact(transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), prompts, replies)


def serve_random(architecture, folder, **flags):
    reference = random_model(architecture)
    reference.save_pretrained(folder)
    sizes = {"chunked_prefill_size": 64, "max_running_requests": 4, "max_total_tokens": 1024}
    with finback.Engine(model_path=str(folder), skip_tokenizer_init=True, **sizes, **flags) as engine:
        return reference, generate(engine, PROMPTS, 24), engine.get_server_info()["internal_states"][0]


def assert_graphed(state):
    counts = state["step_counts"]
    assert counts["decode_graph"] and counts["prefill_graph"], counts
    assert not counts["decode_eager"] and not counts["prefill_eager"], counts


@pytest.mark.parametrize("architecture", ["Qwen3", "Mixtral"])
def test_random_checkpoints_are_exact(tmp_path, architecture):
    reference, replies, _ = serve_random(architecture, tmp_path, device="cpu", dtype="float32")
    assert_exact(reference, PROMPTS, replies)


def test_recorded_graphs_are_exact(tmp_path):
    graphs = {"cuda_graph_backend_decode": "full", "cuda_graph_backend_prefill": "breakable"}
    reference, replies, state = serve_random("Qwen3Moe", tmp_path, device="cpu", dtype="float32", **graphs)
    assert_exact(reference, PROMPTS, replies)
    assert_graphed(state)


def test_a_chat_is_refused_if_the_model_has_no_template(tmp_path):
    transformers.LlamaConfig(architectures=["LlamaForCausalLM"], **SIZES | {"vocab_size": 1024}).save_pretrained(
        tmp_path
    )
    with launch_server(tmp_path, "--tokenizer-path", TINY_V41, command=parrot.COMMAND, env=parrot.ENV) as server:
        reply = server.http.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": "Hello"}]})
    assert reply.status_code == 400 and "no chat template" in reply.text


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", ["Qwen3", "Qwen3Moe", "Mixtral"])
def test_bfloat16_on_the_gpu(tmp_path, architecture):
    reference, replies, state = serve_random(architecture, tmp_path, device="cuda")
    errors = [compare(reference, prompt, reply)[1] for prompt, reply in zip(PROMPTS, replies, strict=True)]
    for phase, parts in {"prompt": [each[:-24] for each in errors], "output": [each[-24:] for each in errors]}.items():
        # Rounding can swap two experts that nearly tie, which moves that token's logprobs a long way.
        quantiles = torch.cat(parts).quantile(torch.tensor([0.5, 0.8, 1.0])).tolist()
        assert quantiles[0] < 0.02 and quantiles[1] < 0.05, f"{phase} errors at 50%, 80% and 100%: {quantiles}"
    assert_graphed(state)
    assert state["compilations_since_ready"] == 0


if __name__ == "__main__":
    run_tests(__file__)
