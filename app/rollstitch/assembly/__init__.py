"""From a rollout's records and facts to its trajectory. Pure and synchronous; arrival order never matters."""
