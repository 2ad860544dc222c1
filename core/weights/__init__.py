"""Weight loading: `checkpoint.py` indexes the files, and workers read them through `weight.py`."""
