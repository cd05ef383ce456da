"""From a heap of text to token shards."""
