"""Teaches a small model to answer a sum with the number alone, by policy gradient. It needs no GPU.

    finback serve --model-path HuggingFaceTB/SmolLM2-135M-Instruct --device cpu --dtype float32 --max-total-tokens 4096
    python examples/policy_gradient.py

finback samples the answers, transformers takes the gradient, and after each step finback loads the new weights.
"""

import argparse
import random
import re
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import requests
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, PreTrainedModel

NUM_PROMPTS, GROUP_SIZE = 4, 8  # in a step, and answers to each prompt
SAMPLING = {"temperature": 1.0, "max_new_tokens": 3}


class Rollout(NamedTuple):
    prompt_ids: list[int]
    output_ids: list[int]
    logprobs: list[float]  # of the output, as the server sampled it
    reward: float


class Report(NamedTuple):
    reward: float
    gaps: Tensor  # between each token's sampled and trained logprob


def make_problem(rng: random.Random) -> tuple[str, int]:
    first, second = rng.randint(1, 5), rng.randint(1, 4)
    return f"Q: What is {first} + {second}?\nA:", first + second


def reward_of(text: str, answer: int) -> float:
    """The right number, with nothing after it but a full stop or the line's end."""
    return float(re.match(rf" ?{answer}(\.|\n|$)", text) is not None)


def post(url: str, route: str, **body: Any) -> Any:
    reply = requests.post(f"{url}/{route}", json=body)
    if not reply.ok:
        raise RuntimeError(f"/{route}: {reply.text}")
    return reply.json()


def roll_out(url: str, rng: random.Random) -> list[Rollout]:
    """A group of answers to each of some new problems, one group after another."""
    problems = [problem for _ in range(NUM_PROMPTS) for problem in [make_problem(rng)] * GROUP_SIZE]
    replies = post(
        url,
        "generate",
        text=[prompt for prompt, _ in problems],
        sampling_params=[SAMPLING | {"sampling_seed": rng.getrandbits(31)} for _ in problems],
        return_logprob=True,
        return_prompt_token_ids=True,
    )
    return [
        Rollout(
            prompt_ids=reply["prompt_token_ids"],
            output_ids=reply["output_ids"],
            logprobs=[entry[0] for entry in reply["meta_info"]["output_token_logprobs"]],
            reward=reward_of(reply["text"], answer),
        )
        for reply, (_, answer) in zip(replies, problems, strict=True)
    ]


def logprobs_of(policy: PreTrainedModel, rollouts: list[Rollout]) -> list[Tensor]:
    """Of each rollout's output. The padding is on the right, where no real token attends to it."""
    ids = pad_sequence([torch.tensor(each.prompt_ids + each.output_ids) for each in rollouts], batch_first=True)
    logprobs = policy(ids[:, :-1]).logits.log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
    rows = zip(logprobs, rollouts, strict=True)
    return [row[len(each.prompt_ids) - 1 :][: len(each.output_ids)] for row, each in rows]


def send_weights(url: str, policy: PreTrainedModel, version: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        policy.save_pretrained(folder)
        post(url, "pause_generation")
        post(url, "update_weights_from_disk", model_path=folder, weight_version=str(version))
        post(url, "continue_generation")


def train(url: str, policy: PreTrainedModel, num_steps: int, learning_rate: float, seed: int) -> Iterator[Report]:
    """REINFORCE, with the mean reward of a rollout's group as its baseline."""
    optimizer = torch.optim.Adam(policy.parameters(), learning_rate, fused=True)
    rng = random.Random(seed)
    for step in range(num_steps):
        send_weights(url, policy, step)
        rollouts = roll_out(url, rng)
        rewards = torch.tensor([each.reward for each in rollouts]).view(NUM_PROMPTS, GROUP_SIZE)
        advantages = (rewards - rewards.mean(1, keepdim=True)).flatten()
        trained = logprobs_of(policy, rollouts)
        loss = -(advantages * torch.stack([each.sum() for each in trained])).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        sampled = torch.tensor([logprob for each in rollouts for logprob in each.logprobs])
        yield Report(rewards.mean().item(), (torch.cat(trained).detach() - sampled).abs())
    send_weights(url, policy, num_steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--url", default="http://127.0.0.1:30000", help="of a server on this machine")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    model_path = requests.get(f"{options.url}/model_info").json()["model_path"]
    policy = AutoModelForCausalLM.from_pretrained(model_path, dtype=torch.float32)
    print("step  reward  mean gap  largest gap")
    for step, report in enumerate(train(options.url, policy, options.steps, options.learning_rate, options.seed)):
        print(f"{step:4}  {report.reward:6.2f}  {report.gaps.mean():8.1e}  {report.gaps.max():11.1e}", flush=True)


if __name__ == "__main__":
    main()
