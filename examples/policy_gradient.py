"""Teaches a model to answer briefly, by policy gradient against a running server.

    phalanx serve HuggingFaceTB/SmolLM2-135M-Instruct --admin-key secret
    PHALANX_ADMIN_KEY=secret python examples/policy_gradient.py

The server samples the answers, this script takes a gradient step on them, and the server then takes the new weights.
"""

import argparse
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM

from phalanx.client import DEFAULT_ADDRESS, AdminClient, Client

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ("What is the capital of France?", "What colour is the sky?", "Who wrote Hamlet?", "What do bees make?")
ANSWERS_PER_QUESTION = 8
MAX_TOKENS = 24
LEARNING_RATE = 1e-4


class Rollout(NamedTuple):
    prompt: list[int]
    answer: list[int]
    logprobs: list[float]
    """The server's, for each token of the answer."""

    @property
    def reward(self) -> float:
        return 1 - len(self.answer) / MAX_TOKENS


def sample(client: Client, question: str, seed: int) -> list[Rollout]:
    prompt = client.tokenize([{"role": "user", "content": question}])
    policy = {"temperature": 1, "top_p": 1, "top_k": 0, "repetition_penalty": 1}
    first = client.generate(prompt, n=ANSWERS_PER_QUESTION, max_tokens=MAX_TOKENS, logprobs=0, seed=seed, **policy)
    return [
        Rollout(prompt, list(each.token_ids), [entry.logprob for entry in each.logprobs])
        for each in (first, *first.others)
    ]


def loss_of(model: Any, rollouts: list[Rollout]) -> torch.Tensor:
    """The answers to one question are each other's baseline."""

    def padded(rows: list[list[Any]]) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True)

    answers, sampled = padded([each.answer for each in rollouts]), padded([each.logprobs for each in rollouts])
    is_token = padded([[1.0] * len(each.answer) for each in rollouts])
    inputs = padded([each.prompt + each.answer for each in rollouts])[:, :-1]
    logits = model(inputs, logits_to_keep=answers.shape[1], use_cache=False).logits
    logprobs = logits.log_softmax(-1).gather(2, answers[..., None])[..., 0]
    # The server rounds the weights to its own type, so its policy differs a little. This ratio corrects for that.
    ratios = (logprobs.detach() - sampled).exp().clamp(max=2)
    rewards = torch.tensor([each.reward for each in rollouts])
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
    return -(advantages[:, None] * ratios * logprobs * is_token).sum() / len(rollouts)


def train(name: str, client: Client, admin: AdminClient, updates: int, folder: Path) -> Iterator[float]:
    """Yields the mean reward before each update, and after the last."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE)
    for update in range(updates + 1):
        groups = [sample(client, question, seed=1000 * update) for question in QUESTIONS]
        yield sum(each.reward for group in groups for each in group) / (len(groups) * ANSWERS_PER_QUESTION)
        if update == updates:
            return
        optimizer.zero_grad()
        for group in groups:
            loss_of(model, group).backward()
        optimizer.step()
        model.save_pretrained(checkpoint := folder.absolute() / f"update-{update + 1}")
        admin.update_weights(checkpoint)
        # The newest checkpoint stays, for any shard or replica that restarts.
        if update:
            shutil.rmtree(folder / f"update-{update}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL, help="the model that the server began with")
    parser.add_argument("--address", default=DEFAULT_ADDRESS, help="the server's gRPC port")
    parser.add_argument("--updates", type=int, default=10)
    parser.add_argument("--checkpoints", type=Path, default="checkpoints", help="a folder that the server sees too")
    arguments = parser.parse_args()
    if not (admin_key := os.environ.get("PHALANX_ADMIN_KEY")):
        parser.error("set PHALANX_ADMIN_KEY to the server's --admin-key")
    with (
        Client(arguments.address, api_key=os.environ.get("PHALANX_API_KEY")) as client,
        AdminClient(arguments.address, admin_key=admin_key) as admin,
    ):
        client.wait_until_ready()
        for update, reward in enumerate(
            train(arguments.model, client, admin, arguments.updates, arguments.checkpoints)
        ):
            print(f"After {update} updates, the mean reward is {reward:.2f}.", flush=True)


if __name__ == "__main__":
    main()
