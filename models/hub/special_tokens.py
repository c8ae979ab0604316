"""Which tokens start and end a model's texts, when its tokenizer may not be its checkpoint's."""

from collections.abc import Iterable

from jshard.data.tokens.tokenizer import Tokenizer, load_tokenizer
from jshard.data.tokens.tokenizer_config import end_tokens
from jshard.utils.files import hub as files


class Vocabularies:
    """The checkpoint's tokenizer beside the one in use. Either may be missing."""

    def __init__(self, source: files.Source | None, tokenizer: Tokenizer | None) -> None:
        self.source, self.tokenizer = source, tokenizer
        self._own = None
        if source and tokenizer and tokenizer.source == str(source):
            self._own = tokenizer
        elif source and tokenizer and files.find_file(source, "tokenizer.json"):
            self._own = load_tokenizer(source)

    def is_kept(self, token: int) -> bool:
        """Whether a token that the checkpoint names still means what it did."""
        if self.tokenizer is None or token < 0:
            return True
        if self._own is None:
            return self.tokenizer.backend is not None
        return self._own.token(token) == self.tokenizer.token(token)

    def ends(self, trained: Iterable[int] = ()) -> list[int]:
        """Where generation stops. `trained` are those that training put after a text."""
        inherited = filter(self.is_kept, end_tokens(self.source) if self.source else ())
        found = [*trained, *inherited, *(self.tokenizer.ends if self.tokenizer else ())]
        return list(dict.fromkeys(map(int, found)))
