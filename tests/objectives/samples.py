"""Preference records, and log-probabilities by the plainest route."""

import jax
import jax.numpy as jnp
import numpy as np

import jshard.data
from tests.data import samples

# Nothing follows the end of a turn, so that TRL's targets are the same.
TEMPLATE = samples.TEMPLATE.replace("<|close|>\n", "<|close|>").replace("{{ bos_token }}", "")


def said(role, content):
    return [{"role": role, "content": content}]


PAIRS = [
    {
        "prompt": said("user", f"Add {i} and {i**3}."),
        "chosen": said("assistant", f"It is {i + i**3}."),
        "rejected": said("assistant", ["It is odd", "No.", "Who knows? Not I"][i % 3]),
    }
    for i in range(8)
]


def alone(folder, records, side):
    """Each record's chat with that answer, in a row of its own."""
    template = jshard.data.load_template(jshard.data.load_tokenizer(folder))
    chats = [{"prompt": x["prompt"], "completion": x[side]} for x in records]
    encoded = [jshard.data.encode_chat(x, template) for x in chats]
    return [
        np.stack([np.pad(x, (0, 64 - len(x))) for x in xs]) for xs in zip(*encoded, strict=True)
    ]


def from_whole_logits(model, tokens, mask, temperature=1.0):
    logits = jax.nn.log_softmax(model(tokens)[:, :-1] / temperature)
    picked = jnp.take_along_axis(logits, tokens[:, 1:, None], -1)[..., 0]
    return jnp.pad(picked * mask[:, 1:], ((0, 0), (1, 0)))
