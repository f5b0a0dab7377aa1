"""Many trials from one config: choosing them, running them, and picking the best."""
