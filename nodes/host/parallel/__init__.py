"""Run a MODEL's blocks on workers. Workers import `guest` from here, so this file imports nothing."""
