"""Discovery, blob transfer and the all-reduce."""
