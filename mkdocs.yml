site_name: linlap
site_description: Uncertainty for a trained PyTorch network, without retraining it
strict: true

theme:
  font: false # the default fonts would be fetched from another site
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight, toc.follow]
  palette:
    - media: "(prefers-color-scheme)"
      toggle: { icon: lucide/sun-moon, name: Switch to light }
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: { icon: lucide/sun, name: Switch to dark }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: { icon: lucide/moon, name: Follow the system }

extra:
  polyfills: [iframe-worker.js] # under another name, one would be fetched from another site

extra_css: [site.css]

nav:
  - Start here:
      - index.md
      - which-number.md
  - Tutorials:
      - tutorials/classifier.md
      - tutorials/fine-tuned.md
      - tutorials/regression.md
      - tutorials/gaussian-process.md
  - Fitting:
      - supported.md
      - likelihoods.md
      - scale.md
      - distributed.md
      - troubleshooting.md
  - Using a posterior:
      - calibration.md
      - decisions.md
      - regression.md
      - wrong-labels.md
      - evidence.md
      - active-learning.md
      - serving.md
  - Other models:
      - gaussian-processes.md
      - infinite-width.md
      - tomography.md
  - Look-up:
      - reference.md
      - commands.md
      - recipes.md
      - method.md
  - Results:
      - Networks: results.md
      - Gaussian processes: results-gp.md
      - Infinite width: results-infinite-width.md
      - CT: results-ct.md
  - The project:
      - checkpoints.md
      - changelog.md
      - contributing.md

exclude_docs: "*.py"

markdown_extensions:
  - docs.hooks.formulas:Formulas
  - docs.hooks.links:Links
  - pymdownx.arithmatex: { generic: true }
  - pymdownx.highlight
  - pymdownx.snippets: { check_paths: true }
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - offline # so that the built pages and their search also work from the disk
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/hooks/doctests.py]
            docstring_options: { returns_multiple_items: false, returns_named_value: false, warn_missing_types: false }
            docstring_section_style: list
            heading_level: 3
            members: false
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_heading: true
            show_source: false
