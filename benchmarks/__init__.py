"""Speed and memory benchmarks. Each states its targets, if any, in its `--help`.

docs/performance.md has the measured figures.
"""
