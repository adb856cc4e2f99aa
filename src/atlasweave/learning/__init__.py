"""Networks that run and learn on a CPU."""
