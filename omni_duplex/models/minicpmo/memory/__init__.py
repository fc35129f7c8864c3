"""How the card's memory is divided, and who holds it."""
