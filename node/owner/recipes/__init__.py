"""From a preset, a model or another trainer's config to a run spec.

`readers` turns what the owner names into a `recipe`: one of the `presets`, a `hub_config`, or a
`cerebras`, `scaling` or `flax` file. `builder` checks its `architecture` and adds the owner's
choices, and `render` writes the spec with the run's `needs`. `inspection` is `node inspect`.
"""
