site_name: ramet
site_description: Reinforcement learning of language models on rewards that a program can check
use_directory_urls: false  # So that site/index.html also works without a server.
exclude_docs: |
  *.py
  __pycache__/

nav:
  - Home: index.md
  - Start:
      - quickstart.md
      - tutorial.md
      - python.md
      - migrating.md
  - Guides:
      - data.md
      - rewards.md
      - hacks.md
      - code.md
      - judge.md
      - pictures.md
      - mixes.md
      - episodes.md
      - agents.md
      - algorithms.md
      - curriculum.md
      - evaluation.md
      - studies.md
      - branches.md
      - using.md
      - sampling.md
      - scaling.md
      - troubleshooting.md
  - Reference:
      - Settings and recipes: settings.md
      - api.md
      - run-folder.md
  - Internals:
      - architecture.md
      - engine.md
  - Evidence:
      - benchmarks.md
      - results.md

# `mkdocs build --strict` fails on any warning.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # The site needs no network.
  features: [content.code.copy, navigation.footer, navigation.sections]
extra_css: [style.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: google
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
