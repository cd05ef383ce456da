"""What all peers must agree on."""

__version__ = "0.1.0"
