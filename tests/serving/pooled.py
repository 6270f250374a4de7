"""Calls and checks for servers that embed or score."""

import random

import numpy as np


def vectors(client, texts, **options):
    return np.array([list(each.values) for each in client.embed(texts, **options).embeddings], np.float32)


def check_same_bits(texts, crowd_size, deployment, server, client, call):
    """Alone, in a shuffled crowd of several steps, and with the last rank killed in one of those steps."""
    alone = np.concatenate([call(client, [text]) for text in texts])
    order = random.Random(0).choices(range(len(texts)), k=crowd_size)
    crowd = [texts[index] for index in order]
    np.testing.assert_array_equal(call(client, crowd), alone[order])
    kill = deployment.inject("kill", len(server.status()["shards"]) - 1)
    np.testing.assert_array_equal(call(client, crowd), alone[order])
    deployment.struck_at(kill)
    assert not server.wait_serving(2)["fallbacks"]
    return alone
