"""Signing a run spec and publishing it with round 0."""

import asyncio
import hashlib
import logging
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from pathlib import Path

from torch import Tensor
from transformers import PretrainedConfig

from node.owner.data.folder import TOKENIZER_FOLDER
from node.owner.generation import GENERATION_FILE, encode_generation, tuned_generation
from node.owner.launching.corpus import train_rows
from node.owner.launching.limits import check_budget, check_limits
from node.owner.launching.run_repo import ATTEMPTS, check_folder, check_sharing, claim, upload_data
from node.owner.public import locate_model
from node.owner.recipes.adapters import settle_targets
from node.owner.recipes.untrained import settle_rows
from node.owner.spec_file import validate_spec
from node.system.backend import PRIVATE_NETWORK
from protocol.base.errors import InvalidError, OperatorError
from protocol.base.interfaces import Chain, Hotkey, Hub
from protocol.base.retry import retry
from protocol.base.signing import digest_of
from protocol.messages import Seal, sign
from protocol.run import Run
from protocol.spec import RunSpec
from protocol.spec.hub_plan import hub_plan
from protocol.spec.signed import dump_spec
from protocol.state import archive
from protocol.state.checkpoint import CONFIG, encode_config, write_checkpoint
from protocol.state.frozen_base import BASE_FILE, digest_of_file, model_config, update_rule
from protocol.training.data.shards import MANIFEST_FILE
from protocol.training.model import buffers
from protocol.training.model.causal_lm import fresh_weights, parse_config, shapes, unflatten
from protocol.training.model.custom import CustomConfig
from protocol.training.model.custom_files import save_base
from protocol.training.model.model_files import hub_config, load_checkpoint
from protocol.training.model.partial_files import ADAPTER_CONFIG_FILE
from protocol.training.model.whole import split, write_adapter_config
from protocol.update.config import OWN_LOOP, UpdateConfig
from validator.publishing.training_log import TRAINING_LOG, extend_log

log = logging.getLogger(__name__)

Files = Mapping[str, bytes | Path]

_WEIGHT_FILES = ("*.safetensors", "*.safetensors.index.json")
_SETTINGS_FILES = (CONFIG, GENERATION_FILE)


def revise(spec: RunSpec, **changes: object) -> RunSpec:
    """Unlike `model_copy`, this checks the result."""
    return validate_spec(spec.model_dump(mode="json", exclude_unset=True) | changes, "the run spec")


def needs_linear_rule(spec: RunSpec) -> bool:
    """Whether it asks for audits of steps that cannot be replayed."""
    return spec.incentives.audits > 0 and not spec.is_replayed


def with_linear_rule(spec: RunSpec) -> RunSpec:
    """At the same rate, since all three optimizers scale their steps alike."""
    update, parts, fragments = spec.update, spec.update.parts, spec.update.fragments
    if update == replace(OWN_LOOP, parts=parts, fragments=fragments):  # it suits the others only
        update = UpdateConfig(parts=parts, fragments=fragments)
    inner = replace(spec.inner, optimizer="kron")
    return spec.model_copy(update={"inner": inner, "update": update})


def check_replayable(spec: RunSpec) -> None:
    """Refuses an optimizer that cannot be replayed, since anybody may mine on a subnet."""
    if needs_linear_rule(spec):
        raise OperatorError(
            f"validators cannot replay {spec.inner.optimizer}, so on a subnet any claim would be "
            "paid; under `inner:` write `optimizer: kron`, at the same rate. Members whom you "
            "trust can keep it, with `node host`"
        )


async def launch(
    spec: RunSpec, data: Path, owner: Hotkey, hub: Hub, chain: Chain, scratch: Path, *, lead: int
) -> Run:
    """`spec` names its chain, repo and coordinators. With no `start_block`, the run starts `lead`
    blocks after round 0 is up. Until the last commit there is no run, so it can be repeated."""
    spec, repo = revise(spec, owner=owner.ss58_address, upgraded_from=None), str(spec.repo)
    rules = await retry("read the run's rules", chain.rules, 2.0, ATTEMPTS)
    if rules.owner != spec.owner:
        raise OperatorError(
            f"subnet {spec.netuid} belongs to hotkey {rules.owner}, and peers follow no other; "
            "launch with that hotkey"
        )
    check_limits(spec, rules)
    spec, weights = await asyncio.to_thread(first_model, spec)
    spec = await asyncio.to_thread(_with_rows, spec, weights, data)
    tokenizer = await asyncio.to_thread(_tokenizer_files, spec, data)
    config = model_config(spec, base := scratch / "base" / BASE_FILE)
    weights = await asyncio.to_thread(split, config, weights, spec.seed)
    if isinstance(config, CustomConfig):
        start = locate_model(str(spec.start_from), _WEIGHT_FILES)
        await asyncio.to_thread(save_base, config, start, base)
    rule = update_rule(spec, config)
    check_budget(spec, rule.layout.size)
    check_folder(data)
    if spec.network != PRIVATE_NETWORK:  # a host lets every coordinator write
        await check_sharing(hub, spec)
    await claim(hub, repo)
    chunks = await upload_data(hub, spec, data, scratch)

    def piece(index: int) -> bytes:
        return rule.piece(weights[rule.layout.pieces[index].slice])

    files = await asyncio.to_thread(write_checkpoint, config, rule, piece, scratch / "model")
    if base.exists():
        files[archive.BASE_PATH] = base
        digest = await asyncio.to_thread(digest_of_file, base)
        spec = revise(spec, base={"dtype": spec.base.dtype, "digest": digest})
    await retry("upload round 0", lambda: hub.upload(repo, files), 2.0, ATTEMPTS)
    now = await retry("read the chain", chain.finalized_block, 2.0, ATTEMPTS)
    start_block = now + lead if spec.start_block is None else spec.start_block
    spec = _as_published(spec, data, chunks, start_block)
    run = await asyncio.to_thread(_sign, spec, owner, piece, len(rule.layout.pieces))
    if spec.lora:
        write_adapter_config(config, spec.start_from, scratch / "model")
        files[ADAPTER_CONFIG_FILE] = scratch / "model" / ADAPTER_CONFIG_FILE
    everything = {**tokenizer, **files, **_documents(run, config, rule.layout.size)}
    commit = await retry("upload", lambda: hub.commit(repo, everything, "Round 0"), 2.0, ATTEMPTS)
    await retry("tag round 0", lambda: hub.tag(repo, commit, f"{spec.name}.0.0"), 2.0, ATTEMPTS)
    return run


def first_model(spec: RunSpec) -> tuple[RunSpec, Tensor]:
    """Round 0's whole weights, and the spec with the matrices that get adapters and the buffers
    that `start_from` has learned."""
    config = parse_config(spec.model)
    if spec.lora:
        spec = revise(spec, lora=asdict(settle_targets(config, spec.lora)))
    if spec.start_from is None:
        return spec, fresh_weights(config, spec.seed)
    try:
        config, weights = load_checkpoint(config, locate_model(spec.start_from, _WEIGHT_FILES))
    except InvalidError as error:
        raise OperatorError(
            f"cannot start from {spec.start_from}: {error}; correct start_from or the model"
        ) from None
    if learned := getattr(config, buffers.KEY, None):
        spec = revise(spec, model=spec.model | {buffers.KEY: learned})
    return spec, weights


def _with_rows(spec: RunSpec, whole: Tensor, data: Path) -> RunSpec:
    if not spec.start_from or not spec.trainable.has_base:
        return spec
    config = parse_config(spec.model)
    weights = unflatten(whole, shapes(config))
    trainable, remark = settle_rows(config, spec.trainable, weights.get, data)
    if not trainable.lora or trainable == spec.trainable:
        return spec
    log.info("%s", remark)
    return revise(spec, lora=asdict(trainable.lora))


def _as_published(spec: RunSpec, data: Path, chunks: str | None, start_block: int) -> RunSpec:
    """The spec without the owner's local paths, which mean nothing to anyone else."""
    manifest = hashlib.sha256((data / MANIFEST_FILE).read_bytes()).hexdigest()
    rows = train_rows(spec, data) if not spec.has_custom_model else None
    local = spec.start_from is not None and Path(spec.start_from).is_absolute()
    return revise(
        spec,
        start_block=start_block,
        start_from=Path(spec.start_from).name if local and spec.start_from else spec.start_from,
        data={"repo": spec.data.repo, "manifest": manifest, "chunks": chunks, "rows": rows},
    )


def _sign(spec: RunSpec, owner: Hotkey, piece: Callable[[int], bytes], parts: int) -> Run:
    text = dump_spec(spec)
    seal = Seal(
        run=digest_of(text),
        hotkey=owner.ss58_address,
        round=0,
        block=spec.start_block or 0,
        previous=None,
        pieces=tuple(digest_of(piece(index)) for index in range(parts)),
    )
    return Run(text, sign(seal, owner).blob)


def _tokenizer_files(spec: RunSpec, data: Path) -> Files:
    folder = data / TOKENIZER_FOLDER
    files: dict[str, bytes | Path] = {path.name: path for path in sorted(folder.glob("[!.]*"))}
    if spec.start_from and not spec.has_custom_model:
        base = locate_model(spec.start_from, _SETTINGS_FILES)
        if settings := tuned_generation(base, folder):
            files[GENERATION_FILE] = encode_generation(settings)
    return files


def _documents(run: Run, config: PretrainedConfig, parameters: int) -> Files:
    return {
        archive.SPEC: run.text,
        archive.round_path(0, archive.SEAL): run.genesis.blob,
        archive.INDEX: archive.Index().model_dump_json().encode(),
        CONFIG: encode_config(hub_config(config), last_allreduce_block=run.start_block, scores={}),
        TRAINING_LOG: extend_log(run, hub_plan(run.spec, parameters).checkpoint_every, b"", ()),
        "README.md": model_card(run.spec, parameters),
    }


def model_card(spec: RunSpec, parameters: int) -> bytes:
    if spec.network == PRIVATE_NETWORK:
        text = f"A model of {parameters:,} parameters, trained in a private run of swarm-node."
        return f"---\ntags:\n- swarm-node\n---\n\n# {spec.name}\n\n{text}\n".encode()
    what, source, fetch = "A language model of", spec.repo, ""
    if spec.trainable.has_base:
        what, source = f"A {'LoRA adapter' if spec.lora else 'part of a model'} with", "./model"
        fetch = f"For the whole model: `node download --repo {spec.repo} --out model`\n\n"
    return f"""\
---
library_name: {"peft" if spec.lora else "transformers"}
pipeline_tag: text-generation
tags:
- swarm-node
- bittensor
---

# {spec.name}

{what} {parameters:,} parameters, trained by a swarm of miners on subnet
{spec.netuid} with swarm-node. It changes as the run goes on; the tag `final` marks its end.

{fetch}```python
from transformers import AutoModelForCausalLM, AutoTokenizer

model = AutoModelForCausalLM.from_pretrained("{source}")
tokenizer = AutoTokenizer.from_pretrained("{source}")
```

| File | What it holds |
|---|---|
| `run.yaml` | the run spec, signed by the owner in `rounds/0/seal.json` |
| `config.json` | the model's config, and each UID's last verdict in `all_reduce_scores` |
| `rounds/N/seal.json` | whose work went into round N, and the digests of the result |
| `rounds/N/verdicts.json` | each UID's verdict, with its reason |
| `trainer_state.json` | the loss, round by round |

To mine: `node run --role miner --repo {spec.repo}`
""".encode()
