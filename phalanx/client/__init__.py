"""Clients of running servers. They need neither torch nor transformers.

    with Client("127.0.0.1:50051") as client:
        for part in client.stream("Once upon a time", max_tokens=32, temperature=0):
            print(part.text, end="")

A prompt is text, token ids, or chat messages such as {"role": "user", "content": "Hello"}. Keyword arguments are the
fields of SamplingParams and ChatOptions, and results are the messages, in inference.proto. Messages, tools and
tool_choice may be in OpenAI's shapes, and JSON may be a dict. Failures raise `phalanx.errors`.

`embed`, `score` and `rerank` take the other fields of their requests, and those of PoolingParams, as keywords.

Given several addresses, a client takes turns among the healthy ones. A call whose server is lost is made again, for up
to `failover_s`, and a stream carries on from its last token.
"""

from phalanx.client.admin import AdminClient
from phalanx.client.asynchronous import AsyncClient
from phalanx.client.blocking import Client
from phalanx.client.messages import Prompt
from phalanx.client.routes import DEFAULT_ADDRESS
from phalanx.net.tls import Tls

__all__ = ["DEFAULT_ADDRESS", "AdminClient", "AsyncClient", "Client", "Prompt", "Tls"]
