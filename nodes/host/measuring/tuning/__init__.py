"""Quench Optimize with a prompt and a latent: try candidates on the user's own model and card."""
