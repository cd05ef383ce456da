"""From text files to token shards.

`prepare` lists the `sources` (local, or a `hub_dataset`), reads their `formats`, cuts documents
into `passages`, and passes those through the `tokenizer` into a `folder` of shards. `resume`
records how far it has come. `stdlib` is the demo's corpus.
"""
