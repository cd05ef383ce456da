"""In a coordinator's slot. The `builder` closes the round and writes its seal, unless the round
has done `harm`. The `coordinator` signs that seal, offers it to the swarm, and anchors it on the
chain, with the votes that each other coordinator's `voter` gives it."""
