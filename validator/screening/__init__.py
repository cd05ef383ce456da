"""Which contributions are merged, and how far each may move the model.

The `screener` runs three tests, cheapest first: `norms` against the round's medians, `duplicates`
by count sketch, and a `loss_check` on fresh rows. The `intake` sketches parts as they
arrive, and `merging` reduces them ahead of the decision. In a `review`, another validator
screens again those whom a seal leaves out.
"""
