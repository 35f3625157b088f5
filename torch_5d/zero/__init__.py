"""ZeRO 0-3: where weights and gradients are between and during their uses."""
