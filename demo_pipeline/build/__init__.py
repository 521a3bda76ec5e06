"""Makes engines from exported graphs: plans, placement, verification and the cache."""
