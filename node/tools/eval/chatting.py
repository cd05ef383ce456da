"""A conversation with a checkpoint, through its tokenizer's chat template."""

from node.owner.data.chats.encoder import ChatEncoder, Example
from node.owner.data.chats.records import BadRecordError, Chat, Message, Record
from node.owner.data.tokenizer import Decoder
from node.tools.eval.checkpoint import Checkpoint
from protocol.base.errors import OperatorError
from protocol.training.config import LocalConfig

_ANY_CHAT = Record("", "Alpaca", {"instruction": "a", "output": "b"})


class Conversation:
    def __init__(self, checkpoint: Checkpoint, system: str | None, device: str) -> None:
        if not checkpoint.tokenizer.chat_template:
            raise OperatorError(f"{checkpoint.name} has no chat template; leave out --chat")
        self._checkpoint = checkpoint
        self._encoder = ChatEncoder(checkpoint.tokenizer)
        self._decoder = Decoder(checkpoint.tokenizer)
        self._evaluator = checkpoint.evaluator(LocalConfig(device))
        self._messages: list[Message] = [{"role": "system", "content": system}] if system else []

    def answer(self, text: str, new_tokens: int, *, temperature: float, seed: int) -> str:
        self._messages.append({"role": "user", "content": text})
        try:
            ids = self._encoder.prompt(Chat(self._messages, []))
            example = self._encoder.encode(_ANY_CHAT)
        except BadRecordError as error:
            raise OperatorError(f"cannot chat with {self._checkpoint.name}: {error}") from None
        self._checkpoint.check_tokens(max(ids))
        ends = (
            *self._checkpoint.stop_tokens(),
            *(example.stops if isinstance(example, Example) else ()),
        )
        stop = [token for token in ends if token is not None]
        new = self._evaluator.generate(
            ids, new_tokens, temperature=temperature, seed=seed, stop=stop
        )
        answer = self._decoder.decode(new, skip_special=True)
        self._messages.append({"role": "assistant", "content": answer})
        return answer
