"""One call of `apply_model`: the wrapper, its plan, and what blocks need while they run."""
