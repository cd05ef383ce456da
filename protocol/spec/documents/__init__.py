"""The one place that reads files that people write. Importing this does not import torch."""

from protocol.spec.documents.parsing import parse_document, read_document
from protocol.spec.documents.run_spec import dump_spec, load_spec, parse_spec, validate_spec

__all__ = [
    "dump_spec",
    "load_spec",
    "parse_document",
    "parse_spec",
    "read_document",
    "validate_spec",
]
