"""`node demo`: a whole swarm on this machine."""
