"""What every other package may use: errors, limits and units. Imports none of them."""
