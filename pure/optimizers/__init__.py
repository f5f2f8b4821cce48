"""One file a rule: an ``init`` and an ``update``."""
