"""The model card of a run's repo."""

from protocol.spec import RunSpec


def model_card(spec: RunSpec, parameters: int) -> bytes:
    return f"""\
---
library_name: transformers
pipeline_tag: text-generation
tags:
- swarm-node
- bittensor
---

# {spec.name}

A language model of {parameters:,} parameters, trained by a swarm of miners on subnet
{spec.netuid} with swarm-node. It changes as the run goes on; the tag `final` marks its end.

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

model = AutoModelForCausalLM.from_pretrained("{spec.repo}")
tokenizer = AutoTokenizer.from_pretrained("{spec.repo}")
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
