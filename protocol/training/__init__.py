"""Model, data assignment and inner steps. Needs only torch and transformers."""
