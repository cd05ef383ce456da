"""`node host --model --data`: from a pretrained model and a file to the spec of a private run.

It prepares the data and asks the planner, as `node data prepare` and `node plan` would. But nobody
knows yet who will come, or with what. So the spec counts `epochs` and not rounds, and its batch is
a matter of the data alone: each member splits it into the passes that its own memory holds.
"""

import json
import logging
import math
import shlex
from dataclasses import dataclass, replace
from pathlib import Path

from node.owner.data import summary
from node.owner.data.folder import is_prepared, read_manifest
from node.owner.data.mixing import prepare_corpus
from node.owner.data.prepare import Settings
from node.owner.data.sources import list_files
from node.owner.planning import training
from node.owner.planning.builder import FRIENDS, Choices, draft_spec, lora_keys
from node.owner.planning.fleet import Fleet
from node.owner.planning.hardware import CPU
from node.owner.planning.plan import Document, Plan
from node.owner.planning.render import render_document
from node.owner.recipes.readers import is_preset, read_source
from node.owner.spec_file import load_spec
from protocol.base.errors import OperatorError
from protocol.base.files import write_atomically
from protocol.base.progress import doing
from protocol.base.signing import digest_of
from protocol.spec import RunSpec
from protocol.training.data.shards import MANIFEST_FILE, ShardIndex

log = logging.getLogger(__name__)

SPEC_FILE = "run.yaml"
ROUNDS = 6
"""The fewest, however fast the cards. The rate falls only between rounds."""
SEATS = 16
STEPS = 250
"""For each of two members. A batch is as large as leaves them so many."""
BATCH_TOKENS = 4096
"""At most: a CPU takes half a minute for such a step of a small model."""
MEASURED_TOKENS = 2048
"""Held out, for each round's loss. They are the same in every round, so few show the trend."""
TEXT_LENGTH = 1024
ADAMW_SHARE = 0.5
"""Of the linear step's rate. Their best rates on the fine-tuning benchmark were 0.006 and 0.012."""
LORA_SHARE = 1 / 3
"""Adapters stay further below the rate that ruins them, which was twice their best."""
TUNED_WIDTH = 576
NARROW_RATE = 0.0005
"""At most, for a model narrower than SmolLM2-135M, on which the rates were tuned. The rule would
give pythia-14m 0.0077. Its held-out loss rose at that rate and at 0.0013, and fell at this."""

_KEYS: Document = {
    # The linear step exists to be replayed, which friends do not need. It spends a good part of a
    # short run on measuring its factors.
    "inner.optimizer": "adamw",
    "incentives.audits": 0,
    "incentives.check_rows": 8,
    "update.steps_per_sync": 1,
    "rounds": ROUNDS,
    "roster.seats": SEATS,
}


@dataclass(frozen=True)
class Tuning:
    model: str
    data: str
    lora: int | None = None
    epochs: float | None = None

    def digest(self) -> str:
        """Identifies the command and the state of its data, so that repeating it resumes the
        run."""
        data = Path(self.data).expanduser()
        files = list_files([str(data / MANIFEST_FILE) if is_prepared(data) else self.data])
        model = Path(self.model).expanduser()
        facts = [str(model.resolve()) if model.is_dir() else self.model, self.lora]
        versions = [(each.size, each.version) for each in files]
        return digest_of(
            json.dumps([facts, float(self.epochs or training.EPOCHS), versions]).encode()
        )


def write_tuning_spec(tuning: Tuning, folder: Path) -> RunSpec:
    """Prepares the data and writes the spec, both in `folder`."""
    model, epochs = tuning.model, tuning.epochs or training.EPOCHS
    if is_preset(model) or Path(model).expanduser().is_file():
        raise OperatorError(
            f"{model} has no weights; --model takes a model's name on Hugging Face, or a "
            "checkpoint's folder. To train from scratch, see `node init`"
        )
    with doing(f"reading the config of {model}"):
        read_source(model)  # a wrong name shows before the data is read
    with doing(f"preparing {tuning.data}"):
        data = _prepare(tuning, folder / "data")
    manifest = read_manifest(data)
    tokens = epochs * sum(shard.tokens for shard in manifest.train)
    choices = Choices(_KEYS | lora_keys(tuning.lora), True, data, None, Fleet(FRIENDS, CPU), tokens)
    with doing("planning the run"):
        plan = draft_spec(model, choices, folder).plan
    document = _for_friends(plan, manifest, epochs)
    header = (
        f"Written by `node host`, to tune {model} on {tuning.data}.",
        "To change it, edit a copy in this folder, and host that with --run in another --home.",
    )
    write_atomically(path := folder / SPEC_FILE, render_document(document, header).encode())
    inner = (spec := load_spec(path)).inner
    log.info(
        "wrote %s: %g epoch(s), %s trained parameters, in steps of %d x %d tokens at a rate of %g",
        *(path, epochs, f"{plan.request.size.parameters:,}"),
        *(inner.batch_size, inner.sequence_length, inner.learning_rate),
    )
    return spec


def _prepare(tuning: Tuning, out: Path) -> Path:
    if is_prepared(given := Path(tuning.data).expanduser()):
        return given
    try:
        prepared = prepare_corpus([tuning.data], None, out, Settings(tuning.model), overwrite=True)
    except OperatorError as error:
        raise OperatorError(_with_whose_flags(str(error), tuning)) from None
    for label, text in summary.describe(prepared, tuning.model).items():
        log.info("%s: %s", label.strip().lower(), text)
    for warning in summary.warnings(prepared.counts, prepared.kinds):
        log.warning("%s", _with_whose_flags(warning, tuning))
    return out


def _with_whose_flags(message: str, tuning: Tuning) -> str:
    if " --" not in message:
        return message
    command = shlex.join(["node", "data", "prepare", tuning.data, "--tokenizer", tuning.model])
    return f"{message}\nGive that flag to `{command} --out data`, and host with --data data"


def _for_friends(plan: Plan, manifest: ShardIndex, epochs: float) -> Document:
    """Fits the batch and the rate to the data. The round's length is left for the host to
    choose."""
    spec, tokens = plan.spec, plan.request.wanted_tokens
    length = spec.inner.sequence_length
    if not manifest.examples:
        held_out = max(shard.tokens for shard in manifest.held_out)
        length = min(length, TEXT_LENGTH, _power_of_two(held_out - 1))
    batch = _power_of_two(min(tokens / (FRIENDS * STEPS), BATCH_TOKENS) / length)
    steps = tokens / (FRIENDS * batch * length)
    rate = _rate(plan, round(steps), epochs)
    inner = {"batch_size": batch, "sequence_length": length, "learning_rate": float(f"{rate:.2g}")}
    kept = {k: v for k, v in plan.document.items() if k not in ("blocks_per_round", "deadlines")}
    return kept | {
        "epochs": epochs,
        "max_steps_per_round": math.ceil(steps / ROUNDS),
        "inner": plan.document["inner"] | inner,
        "publish": {"eval_pages": math.ceil(MEASURED_TOKENS / (batch * length))},
    }


def _rate(plan: Plan, steps: int, epochs: float) -> float:
    """The planner's rates are for rows that are read once. At those, adapters learn a small file by
    heart: three epochs of 150 chats ended at a held-out loss of 1.94, and at a quarter of the rate
    at 1.65."""
    spec = plan.spec
    linear = spec.model_copy(update={"inner": replace(spec.inner, optimizer="kron")})
    share = LORA_SHARE / min(max(epochs, 1), training.EPOCHS) if spec.lora else ADAMW_SHARE
    rate = share * training.learning_rate(linear, plan.request.size, steps)
    return min(rate, NARROW_RATE) if plan.request.size.width < TUNED_WIDTH else rate


def _power_of_two(most: float) -> int:
    return 1 << max(math.floor(math.log2(max(most, 1))), 0)
