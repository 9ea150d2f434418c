site_name: earwitness
site_description: Speaker verification that knows when it has heard too little, and when a voice is faked.
use_directory_urls: false # so that the built pages also open from disk

theme:
  name: material
  font: false # the reader's own fonts, so that the site loads nothing from another host
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }

nav:
  - Home: index.md
  - Getting started:
      - verdicts.md
      - setup.md
      - tutorial.md
      - model-card.md
  - Guides:
      - conditions.md
      - calibration.md
      - corpora.md
      - neural.md
      - encoders.md
      - spoofing.md
      - countermeasure.md
      - repeats.md
      - uncertainty.md
      - scale.md
  - Reference:
      - commands.md
      - recipes.md
      - audio.md
      - formats.md
  - Python API:
      - api/systems.md
      - api/verdicts.md
      - api/data.md
      - api/evaluation.md
      - api/studies.md
      - api/parts.md
  - Background:
      - mathematics.md
      - benchmarks.md
      - architecture.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: google
            # Types are in the signatures, and a result is described in one paragraph.
            docstring_options: { warn_missing_types: false, returns_multiple_items: false, returns_named_value: false }
            filters: ["!^_", "^__call__$"]
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            show_symbol_type_toc: true
