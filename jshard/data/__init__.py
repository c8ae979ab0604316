"""From files of text, chats or tokens to Grain datasets of batches."""

from jshard.data.api import encode_chat, read, read_records
from jshard.data.chats.template import ChatTemplate, load_template
from jshard.data.dataset import Dataset, mix
from jshard.data.tokens.tokenizer import Tokenizer, load_tokenizer

__all__ = [
    "ChatTemplate",
    "Dataset",
    "Tokenizer",
    "encode_chat",
    "load_template",
    "load_tokenizer",
    "mix",
    "read",
    "read_records",
]
