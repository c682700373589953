site_name: pymc_gphmc
site_description: Exact Bayesian inference for expensive likelihoods
theme:
  name: material
  font: false
nav:
  - index.md
  - Guide:
      - simulators.md
      - many-inputs.md
      - long-runs.md
      - outside-programs.md
      - stochastic.md
      - tolerance.md
      - few-calls.md
      - diagnostics.md
      - limits.md
  - Background:
      - method.md
      - benchmarks.md
      - architecture.md
  - Reference:
      - api.md
      - store-format.md
      - surrogate-format.md
markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_section_style: list
            docstring_options:
              warnings: false
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
validation:
  anchors: warn
  omitted_files: warn
