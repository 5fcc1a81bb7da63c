"""Models, text encoders and VAEs from files, and MODELs to files."""
