"""A checkpoint in a folder or on the Hub, opened as data: no pickle and no code of its own."""

from pathlib import Path

from node.owner.data.tokenizer import (
    TOKENIZER_FILES,
    Decoder,
    Passage,
    TransformersEncoder,
    load_tokenizer,
)
from node.owner.generation import GENERATION_FILE, read_generation, stop_tokens
from node.owner.public import locate_model
from node.owner.recipes.architecture import build
from node.owner.recipes.readers import read_mapping, read_recipe
from node.owner.spec_file import validate_spec
from protocol.base.errors import InvalidError, OperatorError
from protocol.spec import RunSpec
from protocol.training.config import LocalConfig
from protocol.training.evaluator import Evaluator
from protocol.training.model.model_files import CONFIG_FILE, load_checkpoint
from protocol.training.model.partial_files import ADAPTER_CONFIG_FILE, TRAINED_FILE
from protocol.upgrade.spec import upgrade_spec

_SPEC_FILE = "run.yaml"
_WEIGHTS = "model*.safetensors"
_PARTS = (ADAPTER_CONFIG_FILE, TRAINED_FILE)


def _read_spec(path: Path) -> RunSpec | None:
    """Nothing is trained by it, so what an earlier release's keys became goes unsaid."""
    if not path.is_file():
        return None
    return validate_spec(upgrade_spec(read_mapping(path))[0], str(path))


class Checkpoint:
    def __init__(self, name: str) -> None:
        others = (_WEIGHTS, _SPEC_FILE, ADAPTER_CONFIG_FILE, GENERATION_FILE)
        folder = locate_model(name, [*TOKENIZER_FILES, *others])
        if not (folder / CONFIG_FILE).is_file():
            raise OperatorError(f"{name} has no {CONFIG_FILE}; name a checkpoint's folder")
        if any((folder / each).is_file() for each in _PARTS) and not any(folder.glob(_WEIGHTS)):
            raise OperatorError(
                f"{name} has only a model's trained part; make it whole with `node download`"
            )
        architecture = build(read_recipe(read_mapping(folder / CONFIG_FILE), name), name)
        self.name, self.folder = name, folder
        self.config, self.context = architecture.config, architecture.context
        self.vocab_size = architecture.size.vocab_size
        self.tokenizer = load_tokenizer(str(folder))
        self.spec = _read_spec(folder / _SPEC_FILE)
        """The spec of the run that made it."""

    def evaluator(self, local: LocalConfig) -> Evaluator:
        try:
            config, weights = load_checkpoint(self.config, self.folder)
        except InvalidError as error:
            raise OperatorError(f"{self.name}: {error}; fetch or save it again") from None
        evaluator = Evaluator(config, local)
        evaluator.load(weights)
        return evaluator

    def stop_tokens(self) -> list[int]:
        """Its tokenizer's end, and those of its generation config."""
        end = self.tokenizer.eos_token_id
        has_own = (self.folder / GENERATION_FILE).is_file()  # A config's may be a mere default.
        listed = stop_tokens(read_generation(self.folder)) if has_own else []
        return listed if end is None else [end, *listed]

    def check_tokens(self, highest: int) -> None:
        if highest >= self.vocab_size:
            raise OperatorError(
                f"{self.name}'s tokenizer gives token {highest}, but its model has only "
                f"{self.vocab_size}; save the model's own tokenizer with it"
            )

    def continue_text(
        self, prompt: str, new_tokens: int, *, temperature: float, seed: int, device: str
    ) -> str:
        """The prompt and what follows it, up to the end of the document."""
        tokenizer, encoder = self.tokenizer, TransformersEncoder(self.tokenizer)
        ids = encoder.encode([Passage(prompt, last=False)])[0] or encoder.encode([Passage("")])[0]
        self.check_tokens(max(ids))
        evaluator = self.evaluator(LocalConfig(device))
        stop = self.stop_tokens()
        new = evaluator.generate(ids, new_tokens, temperature=temperature, seed=seed, stop=stop)
        return Decoder(tokenizer).decode([*ids, *new], skip_special=True)


def default_checkpoint(home: Path) -> str:
    folder = home.expanduser().absolute() / "model"
    if not (folder / CONFIG_FILE).is_file():
        raise OperatorError(f"{folder} has no checkpoint; name one, or make one with `node demo`")
    return str(folder)
