"""Was the claimed work done? `round_audit` fetches what is needed, and rechecks one part of the
coordinator's sums. Receipts show that each row was passed through the model: `round_receipts` draws
rows of every member, `receipt_scores` measures them and `receipt_grades` decides. For a few, the
`mark_test` then measures whether the contribution came from those rows."""
