"""The Hugging Face Hub. Nothing outside this package imports huggingface_hub.

`client` implements `Hub` for a run's repos, with `downloads` that have a size limit, and `uploads`
that go through `xet`. `public` fetches models and datasets by name. Both make their calls as
`attempts` that can time out, and `failures` translates the library's errors into ours.
"""

from protocol.clients.hub.client import HuggingFaceHub
from protocol.clients.hub.public import Listing, fetch_public, list_public, survey_public

__all__ = ["HuggingFaceHub", "Listing", "fetch_public", "list_public", "survey_public"]
