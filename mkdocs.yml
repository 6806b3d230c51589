site_name: optax_fused
theme: readthedocs
nav:
  - index.md
  - optimizers.md
  - muon.md
  - switching.md
  - formats.md
  - hyperparameters.md
  - loop.md
  - sharding.md
  - checkpoints.md
  - numerics.md
  - benchmarks.md
  - api.md
  - architecture.md
  - contributing.md
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
