"""Speed and quality benchmarks. docs/benchmarks.md has their results."""
