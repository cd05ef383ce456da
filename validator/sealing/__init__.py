"""In a coordinator's slot. The `builder` turns the manifests into a seal: it admits,
seats, collects, screens, reduces and takes the outer step. The `coordinator` signs that seal,
offers it to the swarm, and anchors it on the chain, with the votes that each other
coordinator's `voter` gives it."""
