"""Ways to choose the codes and scales of one segment."""
