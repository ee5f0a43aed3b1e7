"""From a name, parts and settings to a `Variant`: the one form in which the rest of archlab sees them."""
