site_name: pyro_vae
theme: readthedocs
nav:
  - Getting started: index.md
  - Choosing a prior: priors.md
  - Your own data: data.md
  - Tables: tables.md
  - Photographs: photos.md
  - Adding a part: parts.md
  - With plain Pyro: pyro.md
  - Training: training.md
  - Plots and export: export.md
  - Files and limits: files.md
  - Results: results.md
  - Performance: performance.md
  - API: api.md
  - Contributing: contributing.md
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            members_order: source
            heading_level: 3
