"""The network.

`causal_lm` builds any transformers causal LM that passes the `config_checks`, and flattens its
weights, which `model_files` saves and loads. `network` arranges it for training, with a chunked
output `head` and a leaner `llama` layer. `jais` is the one architecture that transformers lacks.
`selection` adds adapters and `token_rows` and freezes the rest, `partial_files` stores the two
parts, and `whole` splits and merges them. `probes` asks a model what its config leaves open.
`custom` stands in for a user's own model.
"""
