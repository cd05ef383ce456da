"""The network.

`causal_lm` builds any transformers causal LM and flattens its weights. `network` arranges it for
training, with a chunked output `head` and a leaner `llama` layer. `jais` is the one architecture
that transformers lacks. `selection` adds adapters and freezes the rest, `partial_files` stores the
two parts, and `whole` splits and merges them. `probes` asks a model what its config leaves open.
`custom` stands in for a user's own model.
"""
