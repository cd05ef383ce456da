"""The devnet's Hugging Face Hub.

`server` routes the Hub's HTTP API to `reads` and `writes`, which work on the repos that
`node.stores` keeps on disk. `faults` lets a test make it slow or unreliable.
"""
