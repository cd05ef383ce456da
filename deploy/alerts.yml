# Example Prometheus alerts, for nodes scraped as the job `swarm-node`. The waits suit rounds of
# about 100 minutes; scale those given in hours to your run's.
groups:
  - name: swarm-node
    rules:
      - alert: NodeDown
        expr: up{job="swarm-node"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer. Start it again, and read its log."

      - alert: NodeNotReady
        expr: swarm_ready == 0
        for: 30m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is not following the run. /readyz says why."

      - alert: MinerNotTraining
        expr: swarm_tokens_per_second == 0 and on (instance) swarm_next_round unless swarm_resting == 1
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} takes no steps. Look in its log for a GPU or data error."

      - alert: RoundFailed
        expr: swarm_last_verdict{status=~"FAIL|NOT_ALIVE"} == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} was judged {{ $labels.status }}. Run `node explain`."

      - alert: MinerEarnsNothing
        expr: swarm_share == 0 and on (instance) swarm_node_info{role="miner"}
        for: 4h
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no share of the weights. Run `node explain`."

      - alert: RoundsAreSkipped
        expr: swarm_next_round - swarm_head_round > 3
        labels: {severity: warning}
        annotations:
          summary: "Two rounds in a row have no seal. Tell the run's coordinators."

      - alert: SealDisputed
        expr: swarm_disputes > 0
        labels: {severity: critical}
        annotations:
          summary: "A seal's arithmetic was found wrong. Run `node verify`."
