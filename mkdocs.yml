site_name: jaxml
site_description: Metric learning in JAX
strict: true
validation: { anchors: warn }
use_directory_urls: false  # So that the site also opens from a folder.
exclude_docs: hooks.py
hooks: [docs/hooks.py]
extra_css: [style.css]
theme:
  name: material
  font: false  # Web fonts would need the network.
  features: [navigation.tabs, navigation.footer, content.code.copy, search.highlight]
nav:
  - Start:
      - Welcome: index.md
      - Quick start: notebooks/quick_start.md
      - Pick a method: choosing.md
  - Tutorials:
      - Maurer's method: notebooks/maurer_one_shot.md
      - RVML: notebooks/rvml_virtual_points.md
      - Text search: notebooks/text_search.md
      - Train an encoder in three ways: notebooks/train_an_encoder.md
      - Sweeps and gradients: notebooks/research.md
  - Guides:
      - Improve pretrained embeddings: embeddings.md
      - Recognise, or reject: recognition.md
      - Serve without JAX: serving.md
      - Research use: transformations.md
      - Differentiate through a fit: derivatives.md
      - Train an encoder: encoders.md
      - Write your own learner: own-learner.md
      - Fit large data: scaling.md
      - Come from metric-learn: metric-learn.md
  - Methods:
      - RVML: rvml.md
      - Maurer: maurer.md
      - The baselines: baselines.md
  - Evidence:
      - Results: results.md
      - Speed: speed.md
  - Reference:
      - Overview: api.md
      - Inputs and limits: inputs.md
      - Saved metrics: file-format.md
      - Changelog: changelog.md
  - Contributing:
      - Checks and layers: contributing.md
markdown_extensions:
  - attr_list
  - pymdownx.arithmatex: { generic: true }
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }
plugins:
  - search
  - offline
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: { warnings: false }
            heading_level: 1
            show_root_heading: true
            show_source: false
            separate_signature: true
            summary: { functions: true }
