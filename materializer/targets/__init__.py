"""Where rows go: the two forms of a target behind one interface, and comparing a result with them."""
