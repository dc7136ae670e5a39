"""The search for the cheapest deployments that meet two latency targets."""
