"""What every layer uses: the three kinds of error, atomic files, tasks and retries, digests and
signatures, and `interfaces`, through which the loops reach the chain, the Hub and other peers."""
