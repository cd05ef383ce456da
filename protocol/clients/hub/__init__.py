"""The Hugging Face Hub. Nothing outside this package imports huggingface_hub."""

from protocol.clients.hub.client import HuggingFaceHub
from protocol.clients.hub.public import Listing, fetch_public, list_public, survey_public

__all__ = ["HuggingFaceHub", "Listing", "fetch_public", "list_public", "survey_public"]
