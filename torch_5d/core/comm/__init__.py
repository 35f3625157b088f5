"""How ranks find each other, exchange tensors, and agree."""
