site_name: covey
site_description: Train language models by reinforcement, with GRPO and its relatives.
use_directory_urls: false  # so that site/index.html opens without a server
hooks: [docs/hooks.py]
watch: [src, examples, CONTRIBUTING.md, CHANGELOG.md]
exclude_docs: |
  *.py
  __pycache__/
not_in_nav: repository/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # the site fetches nothing from other hosts
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}
extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [docs/hooks.py:FieldTables]
            filters: ["!^_"]
            heading_level: 3
            line_length: 100
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: index.md
  - Tutorial:
      - Your first run: tutorial.md
      - On a GPU: gpu.md
      - Finding a gamed reward: workbench.md
  - How-to:
      - Load data: data.md
      - Write rewards: rewards.md
      - Evaluate and compare: evaluation.md
      - Track a run: tracking.md
      - Use LoRA, experts and images: models.md
      - Train a reasoning model: reasoning.md
      - Train an agent: agents.md
      - Use a library's environment: environments.md
      - Distil and fine-tune: teachers.md
      - Sample with vLLM: engines.md
      - Resume and scale up: scaling.md
      - Run another tool's config: migrating.md
      - Run a TRL script or a plugin: scripts.md
      - Run an ART script: art.md
      - Contribute: repository/CONTRIBUTING.md
  - Reference:
      - Commands: commands.md
      - Python API: python.md
      - Settings and metrics: settings.md
      - Every key: reference.md
      - HTTP APIs: endpoint.md
      - Algorithms: algorithms.md
      - Is it learning?: diagnosis.md
      - The report: report.md
      - Other tools' options: options.md
      - Tested hardware: hardware.md
      - Changelog: repository/CHANGELOG.md
  - Explanation:
      - Architecture: architecture.md
      - Performance: performance.md
      - Learning: learning.md
