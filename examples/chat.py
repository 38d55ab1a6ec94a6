"""Chat with SmolLM2: python examples/chat.py LIBRARY TOKENIZER. docs/language-models.md says how to make both."""

import sys
from collections.abc import Iterator

import numpy as np
from tokenizers import Tokenizer

import relay_onnx

LONGEST_ANSWER = 300


class Chat:
    def __init__(self, library: str, tokenizer: str) -> None:
        self.model = relay_onnx.load(library)
        self.tokenizer = Tokenizer.from_file(tokenizer).compile()
        self.state = self.model.new_state()
        self.length = 0
        self.unread = "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"

    def read(self, tokens: list[int]) -> int:
        """Add the tokens to the conversation, and give the likeliest to come next."""
        end = self.length + len(tokens)
        inputs = {
            "input_ids": np.array([tokens]),
            "attention_mask": np.ones((1, end), np.int64),
            "position_ids": np.arange(self.length, end)[None],
        }
        (logits,) = self.model.run({port.name: inputs[port.name] for port in self.model.inputs}, state=self.state)
        self.length = end
        return int(logits[0, -1].argmax())

    def answer(self, question: str) -> Iterator[str]:
        """Yields the text as it comes. Markers within the question count as plain text."""
        before = self.tokenizer.encode(f"{self.unread}<|im_start|>user\n")
        asked = self.tokenizer.encode(question, encode_special_tokens=True)
        after = self.tokenizer.encode("<|im_end|>\n<|im_start|>assistant\n")
        token = self.read(before.ids + asked.ids + after.ids)
        self.unread = "<|im_end|>\n"
        stream = self.tokenizer.decode_stream()
        for _ in range(LONGEST_ANSWER):
            if token == self.tokenizer.token_to_id("<|im_end|>"):
                return
            yield stream.step(token) or ""
            token = self.read([token])


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    chat = Chat(*sys.argv[1:])
    print("> ", end="", flush=True)
    for line in sys.stdin:
        for piece in chat.answer(line.strip()):
            print(piece, end="", flush=True)
        print("\n> ", end="", flush=True)
