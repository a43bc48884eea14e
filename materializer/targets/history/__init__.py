"""What may be done to frozen rows from outside a step: take them over, migrate them and erase them."""
