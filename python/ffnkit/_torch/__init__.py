"""ffnkit as torch sees it: the operators, and the way to them for calls that cannot go straight to the extension."""
