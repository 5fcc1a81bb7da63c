"""Run a MODEL's blocks on workers. Workers import `worker_hooks` from here, so this file imports nothing."""
