"""Sample a MODEL or look into it, in order to learn something about it."""
