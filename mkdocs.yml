site_name: pyro_vae
theme: readthedocs
nav:
  - Guides:
      - Getting started: index.md
      - The ideas, and reading a report: ideas.md
      - A table: tables.md
      - Photographs: photos.md
      - Single cells and other counts: cells.md
      - Time series: series.md
      - Strings and other tokens: tokens.md
      - Labels and missing values: labels.md
      - Choosing and comparing priors: priors.md
      - Writing a prior: parts.md
      - A kind of data of your own: domains.md
      - A model of your own in Pyro: pyro.md
      - Controlling training: training.md
      - Plots and export: export.md
  - Reference:
      - Data: data.md
      - Decoders: decoders.md
      - Defaults: defaults.md
      - Rules for parts and subclasses: contract.md
      - Files and limits: files.md
      - API: api.md
  - Evidence:
      - Results: results.md
      - Performance: performance.md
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
