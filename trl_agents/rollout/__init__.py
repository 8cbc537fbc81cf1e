"""Playing episodes: a policy and a pool of environments."""
