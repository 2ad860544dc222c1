"""Running one model on several ranks, as local processes or on Ray."""
