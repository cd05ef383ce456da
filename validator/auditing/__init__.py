"""Was the claimed work done? `round_audit` fetches a sample of the merged contributions,
and rechecks one part of the coordinator's sums. The `mark_test` measures whether a contribution
fits the pages that its miner claims."""
