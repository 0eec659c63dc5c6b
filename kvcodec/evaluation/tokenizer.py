"""A model's tokenizer and chat template, which can be used before its weights are loaded."""

from typing import TYPE_CHECKING

import torch

from kvcodec.errors import KVCodecError
from kvcodec.evaluation.model import first_line

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Tokenizer:
    """Turns text into token ids, which are `[1, tokens]` and on the CPU.

    Attributes:
        opening: the special tokens with which a plain text starts, such as BOS. There may be none.
    """

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer = tokenizer
        probe = tokenizer("a", return_special_tokens_mask=True)
        if all(probe.special_tokens_mask):  # Without its files, transformers may make an empty one.
            raise KVCodecError("its tokenizer has no vocabulary; save the tokenizer beside it")
        count = probe.special_tokens_mask.index(0)
        self.opening = torch.tensor([probe.input_ids[:count]], dtype=torch.int64)

    def tokens(self, text: str) -> torch.Tensor:
        """Returns the ids of a text, and adds no special tokens."""
        ids = self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        return torch.tensor([ids], dtype=torch.int64)

    def text(self, ids: torch.Tensor) -> str:
        return self._tokenizer.decode(ids[0], clean_up_tokenization_spaces=False)

    def opened(self, ids: torch.Tensor) -> torch.Tensor:
        """Makes a piece of plain text into a sequence. Some models are lost without their BOS."""
        return torch.cat([self.opening, ids], 1)

    def chat(self, turns: list[str], *, awaits_answer: bool = False) -> torch.Tensor:
        """Returns the ids of a conversation in which a user and an assistant take turns.

        With `awaits_answer`, it ends where the text of the assistant's next turn would start.
        """
        if not self._tokenizer.chat_template:
            raise KVCodecError(
                f"{self._tokenizer.name_or_path} has no chat template; leave out --chat, or name "
                "the model's instruction-tuned version"
            )
        messages = [
            {"role": "assistant" if number % 2 else "user", "content": turn}
            for number, turn in enumerate(turns)
        ]
        try:
            text = self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=awaits_answer
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise KVCodecError(f"the model's chat template fails: {first_line(error)}") from None
        return self.tokens(text)  # The template has written the special tokens itself.
