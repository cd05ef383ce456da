"""What all peers must agree on."""

__version__ = "0.3.0"
