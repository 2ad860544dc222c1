"""Vision towers, and the inputs by which their output enters a decoder."""
