"""Private runs: one machine stands in for the chain and the Hub, for people whom it has invited.

The host: `start` takes its port and its `identity`, and `hosting` runs it, on a spec that `pace`
has fitted. Its `server`, which `serving` puts together, answers the calls of `wire` over TLS, and
only to `members`. Behind it `chain` makes blocks, and `files` keeps the repos, which `mirror`
copies to the real Hub. `roll` lists the guests. `timeline` knows a home that is not current, with
a `stamp`, and `restoring` goes on from one.

A guest: an `invitation` becomes a `membership`, with which `backend` opens a `link` to the host.
`clients` puts the link behind `Chain` and `Hub`, so a node's loops cannot tell it from a subnet.
"""
