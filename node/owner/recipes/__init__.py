"""From a preset, a model or another trainer's config to what it says of a run.

`readers` turns what the owner names into a `recipe`: one of the `presets`, a `hub_config`, or a
`cerebras`, `scaling` or `flax` file. `architecture` checks its model, and `needs` says what a run
asks of a machine. `inspection` is `node inspect`.
"""
