"""What each node does to a MODEL. All but Quantize only change a setting of its plan."""
