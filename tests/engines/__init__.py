"""Several engines: routing, affinity, failover and connections."""
