"""How often a reply violates: draws, estimates and intervals."""
