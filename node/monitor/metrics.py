"""A node's status in Prometheus's text format."""

from collections.abc import Iterator

from prometheus_client import PROCESS_COLLECTOR, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily
from prometheus_client.registry import Collector

from node.monitor.status import NodeStatus
from protocol import __version__
from protocol.messages import Status

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

GAUGES = {
    "round": "The last round that this node applied.",
    "head_round": "The last round that the chain shows as sealed.",
    "next_round": "The round whose boundary comes next; absent once the run has ended or stopped.",
    "block": "The finalized block.",
    "blocks_to_boundary": "Blocks until the next round's boundary.",
    "members": "Miners merged in the last round applied.",
    "outer_steps": "Outer steps in the last round applied.",
    "share": "This UID's share of the weights, from 0 to 1.",
    "tokens_per_second": "Tokens that this miner trained a second, over the last minute.",
    "resting": "1 while this miner has taken all the steps that the run allows in a round.",
    "swarm_tokens_per_second": "Tokens merged in the last round applied, a second.",
    "loss": "The mean training loss of this miner's last round.",
    "held_out_loss": "The global model's held-out loss.",
    "disputes": "Errors found in the last judged seal.",
    "missed_checks": "Replays that lapsed in the last judged round.",
    "failed_replays": "Audits that miners failed in the last judged round.",
    "waiting_tokens": "What this miner has earned that waits for a replay.",
    "unvested_tokens": "What this miner has earned that is vesting.",
}


def encode_metrics(status: NodeStatus) -> bytes:
    return generate_latest(_Snapshot(status))


class _Snapshot(Collector):
    def __init__(self, status: NodeStatus) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status = self._status
        labels = {key: getattr(status, key) for key in ("role", "hotkey", "uid", "run")}
        known = {key: str(value) for key, value in labels.items() if value is not None}
        yield InfoMetricFamily("swarm_node", "Who this is.", known | {"version": __version__})
        yield GaugeMetricFamily("swarm_ready", "1 if /readyz passes.", status.trouble is None)
        if status.run_state:
            yield InfoMetricFamily("swarm_run", "Its progress.", {"state": status.run_state.name})
        for field, text in GAUGES.items():
            if (value := getattr(status, field)) is not None:
                yield GaugeMetricFamily(f"swarm_{field.replace('swarm_', 'merged_')}", text, value)
        yield CounterMetricFamily("swarm_sent_bytes", "To peers.", status.bytes_sent)
        yield CounterMetricFamily("swarm_received_bytes", "From peers.", status.bytes_received)
        counts = CounterMetricFamily("swarm_verdicts", "Our verdicts.", labels=["status"])
        last = GaugeMetricFamily("swarm_last_verdict", "1 for our last verdict.", labels=["status"])
        latest = status.verdicts[-1].status if status.verdicts else None
        for each in Status:
            counts.add_metric([each.value], status.verdict_counts.get(each, 0))
            last.add_metric([each.value], each is latest)
        yield from (counts, last, *PROCESS_COLLECTOR.collect())
