"""How much each matrix's errors cost, and where bytes buy the most."""
