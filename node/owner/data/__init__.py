"""From files of text or chats to token shards.

`prepare` lists the `sources` (local, or a `hub_dataset`) and reads their `formats`. It cuts
documents into `passages` for the `tokenizer`, or turns `chats` into examples, and fills a `folder`
of shards. `resume` records how far it has come, and `summary` says what it found. `mixing` deals
several sources into every shard. `examples` reads them back, and `packing` fits them into a run's
rows at its launch. `stdlib` is the demo's corpus. Tokenizers and templates run in a `worker`.
"""
