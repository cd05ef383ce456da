"""`node run`. The `runtime` takes a chain and a Hub from a `backend`, opens a port
(`listening`), runs the start-up `checks`, and builds one of the `roles` on them."""
