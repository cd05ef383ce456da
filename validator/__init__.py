"""What only validators do."""
