"""The unit and its user, as `stallwatch service install` copies them."""
