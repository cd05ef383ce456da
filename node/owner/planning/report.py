"""A plan and its forecast, as rows for people."""

from node.owner.planning.fleet import UTILISATION
from node.owner.planning.forecast import Forecast
from node.owner.planning.pace import GOODPUT, ROUND_TRIP
from node.owner.planning.plan import Plan
from node.owner.planning.wording import count, duration, memory, size
from node.owner.recipes.needs import BLOCK_SECONDS


def outline(plan: Plan, forecast: Forecast) -> dict[str, str]:
    """For whom the run is planned, and how long it is."""
    fleet, blocks = plan.request.fleet, forecast.blocks_per_round
    card = forecast.gpu or "your card"
    cards = card if fleet.gpus_per_miner == 1 else f"{fleet.gpus_per_miner} x {card}"
    run = "no end"
    if forecast.days and forecast.tokens:
        run = f"{forecast.rounds:,} rounds, {forecast.outer_steps:,} outer steps, "
        run += f"{count(forecast.tokens)} tokens, {forecast.days:,.2f} days"
        run += f" ({duration(forecast.days * 86400)})" if forecast.days < 2 else ""
    return {
        "Miners": f"{forecast.miners} on {cards} at {fleet.link:g} Mbit/s, "
        f"{forecast.tokens_per_second:,.0f} tokens a second each",
        "Run": run,
        "Round": f"{blocks} blocks ({duration(blocks * BLOCK_SECONDS)}), "
        f"{forecast.steps_per_round:,} inner steps",
        "Outer step": f"every {duration(forecast.seconds_per_outer_step)}, in "
        f"{plan.spec.update.fragments} fragments, at {forecast.bits} bit(s) up and "
        f"{forecast.result_bits} down",
    }


def details(plan: Plan, forecast: Forecast) -> dict[str, str]:
    return _choices(plan, forecast) | _resources(plan, forecast) | _basis(plan)


def _choices(plan: Plan, forecast: Forecast) -> dict[str, str]:
    inner, schedule = plan.spec.inner, plan.spec.schedule
    decay = "no decay"
    if schedule.decay != "constant":
        share = f"{100 * schedule.final_share:g}%"
        decay = f"{schedule.decay_rounds:,} of {schedule.decay} decay to {share}"
    epochs = "unknown; name prepared --data, or --data-tokens"
    return {
        "A newcomer": f"catches up in {duration(forecast.catch_up_seconds)}",
        "Batch": f"{inner.batch_size:,} x {inner.sequence_length:,} tokens a miner, "
        f"{count(forecast.global_batch_tokens)} in all",
        "Rate": f"{inner.optimizer} at {inner.learning_rate:g}, weight decay "
        f"{inner.weight_decay:g}; {schedule.warmup_rounds:,} round(s) of warm-up, {decay}",
        "Epochs": epochs if forecast.epochs is None else f"{forecast.epochs:,.2f}",
        "Efficiency": f"about {forecast.efficiency:.0%} of data-parallel training on the same GPUs",
    }


def _resources(plan: Plan, forecast: Forecast) -> dict[str, str]:
    f, fleet = forecast, plan.request.fleet
    thrifty = not fleet.holds(plan.spec, plan.request.size, checkpointing=False)
    cost = "no end, so no total"
    if f.gpu_hours:
        price = "give --price for the sum" if f.cost is None else f"{f.cost:,.2f} at your price"
        cost = f"{f.gpu_hours:,.1f} GPU-hours with one coordinator; {price}"
    sharded = f" on each of {f.validator_gpus}" if f.validator_gpus > 1 else ""
    corpus = f"with {size(f.corpus_bytes)} of data" if f.corpus_bytes else "beside the data"
    return {
        "A miner": f"{size(f.miner_down_bytes)} down and {size(f.miner_up_bytes)} up a round; "
        f"GPU {memory(f.miner_gpu_bytes)}{' with activation checkpointing' if thrifty else ''}, "
        f"host {memory(f.miner_host_bytes)}, disk {size(f.miner_disk_bytes)}",
        "A validator": f"{size(f.validator_down_bytes)} down a round; GPU "
        f"{memory(f.validator_gpu_bytes)}{sharded}, host {memory(f.validator_host_bytes)}, disk "
        f"{size(f.validator_disk_bytes)}",
        "A coordinator": f"a validator, and {size(f.coordinator_up_bytes)} up to the Hub",
        "The Hub": f"up to {size(f.hub_bytes_per_day)} a day, and {size(f.hub_bytes_stored)} "
        f"stored {corpus}",
        "Cost": cost,
    }


def _basis(plan: Plan) -> dict[str, str]:
    return {label.capitalize(): text for label, text in basis(plan).items()}


def basis(plan: Plan) -> dict[str, str]:
    """Which figures are measured, and which are not."""
    fleet = plan.request.fleet
    measured = (
        "efficiency, as a curve through runs of small models with up to 64 peers; the time of a "
        "sync's arithmetic, on a CPU"
    )
    assumed = (
        f"every seat is taken and no round is skipped; {GOODPUT:.0%} of a link is payload, and a "
        f"round trip takes {1000 * ROUND_TRIP:.0f} ms"
    )
    if fleet.tokens_per_second:
        measured = f"a miner's speed, by you; {measured}"
    else:
        assumed = (
            f"a miner reaches {UTILISATION:.0%} of its card's peak (measure it with `node bench`, "
            f"and give --tokens-per-second); {assumed}"
        )
    return {
        "measured": measured,
        "assumed": assumed,
        "arithmetic": "all the rest. We have trained no model of real size, nor tuned the rates at "
        "this size",
    }
