"""From a model, a fleet of miners and a budget of tokens to a run spec: `node plan`, `node init`.

The `planner` is a pure function. From the `fleet`, the model of time in `pace` and the measured
`efficiency` it chooses the syncs, the round and the `training` settings, which make a `plan`.
`forecast` works out what such a run takes, and `cautions` what would be wasted. `builder` reads the
owner's files for them, `render` writes the spec, and `report` words the forecast.
"""
