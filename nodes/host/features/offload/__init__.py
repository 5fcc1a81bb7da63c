"""Keep some blocks on the device, and stream the rest."""
