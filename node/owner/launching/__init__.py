"""What a run's owner does: launch it, and amend it."""
