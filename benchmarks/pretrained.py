"""The linear rule beside Muon on a pretrained model, each miner on the product's `Trainer`.

Eight miners go on training pythia-14m on the standard library's source. It downloads the model.
They compute in float32, since this model's gradients in bfloat16 are mostly noise.
"""

from functools import partial
from typing import Any

from benchmarks import quality, report
from benchmarks.lab import Lab, text
from benchmarks.syncs import Plan, Swarm, Trainers, deal
from protocol.training.config import InnerConfig
from protocol.update.config import UpdateConfig

MODEL = "EleutherAI/pythia-14m"
PEERS, ROWS, LENGTH, PERIOD, OUTER_STEPS = 8, 2, 128, 4, 64
SEED = 1
RATES = (6e-5, 1.25e-4, 2.5e-4, 5e-4, 1e-3)
"""Each rule gets its best."""


def plans(outer_steps: int) -> list[Plan]:
    linear = [
        Plan(
            InnerConfig("kron", rate, batch_size=ROWS, sequence_length=LENGTH),
            UpdateConfig(),
            PEERS,
            outer_steps,
            PERIOD,
        )
        for rate in RATES
    ]
    return linear + [quality.under_muon(plan, plan.inner.learning_rate) for plan in linear]


def measure(device: str, plan: Plan) -> dict[str, Any]:
    lab = Lab(plan.inner, SEED, MODEL)
    swarm = Swarm(plan, Trainers([lab.trainer_in(device, half=False) for _ in range(plan.peers)]))
    return {
        "rule": plan.inner.optimizer,
        "rate": plan.inner.learning_rate,
        "tokens": plan.rows * LENGTH,
        "rows for the factors": len(plan.refreshes) * plan.sample_rows,
        "first loss": lab.held_out_loss(lab.first_weights, device),
        "last loss": lab.held_out_loss(swarm.train(*deal(lab, plan)), device),
    }


def main() -> None:
    args = quality.parser(__doc__).parse_args()
    cache = report.Cache("pretrained", args.fresh)
    chosen = plans(1)[:: len(RATES)] if args.quick else plans(OUTER_STEPS)
    text(MODEL)  # Prepared once, before the workers would race for it.
    with quality.workers(args.workers) as pool:
        rows = list(pool.map(cache.get, chosen, [partial(measure, args.device, p) for p in chosen]))
    report.publish("pretrained", {f"{MODEL}, held-out loss": rows}, args)


if __name__ == "__main__":
    main()
