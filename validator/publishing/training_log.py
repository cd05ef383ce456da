"""`trainer_state.json`: the run's history as transformers' `TrainerState`, one step a round."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from protocol.messages import Quality, Report
from protocol.run import Run
from protocol.state.archive import Archive

TRAINING_LOG = "trainer_state.json"
LIMIT = 2**23
MAX_ENTRIES = 8192
WHOLE_ROUNDS = 1024


def extend_log(
    run: Run,
    save_steps: int,
    old: bytes,
    reports: Sequence[Report],
    first: Quality | None = None,
    turns: Mapping[int, int] | None = None,
) -> bytes:
    """The log with these rounds added. One that cannot be read is begun again.

    `turns` are those of the rounds' seals, and `first` is the model's quality before round 1.
    """

    def turn_of(number: int) -> int:
        return (turns or {}).get(number) or max(run.turn_of(number), 0)

    history, tokens, step = _read(old)
    if first and not any(entry["step"] == 0 for entry in history):
        history.insert(0, _evaluation(run, first, 0) | _place(run, 0, 0))
    for report in reports:
        if report.round > step:
            step = report.round
            tokens += sum(verdict.tokens for verdict in report.verdicts)
            history += _entries(run, report, turn_of(step), tokens)
            if report.held_out and (sources := report.held_out.sources):
                losses = {f"eval_{name}_loss": round(loss, 4) for name, loss in sources.items()}
                history.append(losses | _place(run, step, turn_of(step)))
    turn = turn_of(step)
    state: dict[str, Any] = {
        "best_global_step": None,
        "best_metric": None,
        "best_model_checkpoint": None,
        "epoch": _place(run, step, turn)["epoch"],
        "eval_steps": 1,
        "global_step": step,
        "is_hyper_param_search": False,
        "is_local_process_zero": True,
        "is_world_process_zero": True,
        "log_history": _thinned(history, step),
        "logging_steps": 1,
        "max_steps": step + max(run.budget - turn, 0) if run.budget else 0,
        "num_input_tokens_seen": tokens,
        "num_train_epochs": 1,
        "save_steps": save_steps,
        "stateful_callbacks": {},
        "total_flos": 0.0,
        "train_batch_size": run.spec.inner.batch_size,
        "trial_name": None,
        "trial_params": None,
    }
    return f"{json.dumps(state, indent=1)}\n".encode()


async def read_losses(archive: Archive, commit: str) -> dict[int, float]:
    """The held-out loss of each round that the log has one for."""
    history, _, _ = _read(await archive.read(commit, TRAINING_LOG, LIMIT))
    losses = ((entry["step"], entry.get("eval_loss")) for entry in history)
    return {step: loss for step, loss in losses if isinstance(loss, float)}


def _read(old: bytes) -> tuple[list[Any], int, int]:
    try:
        state = json.loads(old)
        tokens, step = int(state["num_input_tokens_seen"]), int(state["global_step"])
        return [entry for entry in state["log_history"] if entry["step"] <= step], tokens, step
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        return [], 0, 0


def _thinned(history: list[Any], step: int) -> list[Any]:
    """A full log keeps the last rounds whole, and of the others every second, fourth, and so on."""
    stride = 1
    while len(history) > MAX_ENTRIES and stride < step:
        stride *= 2
        history = [
            entry
            for entry in history
            if entry["step"] % stride == 0 or entry["step"] > step - WHOLE_ROUNDS
        ]
    return history[-MAX_ENTRIES:]


def _place(run: Run, step: int, turn: int) -> dict[str, Any]:
    """An epoch is the run's budget, of which skipped rounds spend nothing."""
    return {"epoch": turn / run.budget if run.budget else 0.0, "step": step}


def _entries(run: Run, report: Report, turn: int, tokens: int) -> list[dict[str, Any]]:
    step = report.round
    common = _place(run, step, turn)
    entries: list[dict[str, Any]] = []
    if train := report.train:
        measured = {
            "entropy": train.entropy,
            "grad_norm": report.grad_norm,
            "learning_rate": run.spec.inner.learning_rate * run.rate_factor(step, turn),
            "loss": train.loss,
            "mean_token_accuracy": train.accuracy,
            "num_tokens": float(tokens),
        }
        entries.append(measured | common)
    if report.held_out:
        entries.append(_evaluation(run, report.held_out, tokens) | common)
    return entries


def _evaluation(run: Run, held_out: Quality, tokens: int) -> dict[str, Any]:
    if not held_out.tokens:
        return {"eval_loss": held_out.loss}
    inner, seconds = run.spec.inner, max(held_out.seconds, 1e-6)
    rows = held_out.tokens / inner.sequence_length
    return {
        "eval_entropy": held_out.entropy,
        "eval_loss": held_out.loss,
        "eval_mean_token_accuracy": held_out.accuracy,
        "eval_num_tokens": float(tokens),
        "eval_runtime": seconds,
        "eval_samples_per_second": rows / seconds,
        "eval_steps_per_second": rows / inner.batch_size / seconds,
    }
