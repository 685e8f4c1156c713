# `make docs` builds the manual as a site. It must load nothing from other hosts.
site_name: Intarsia
site_dir: build/site
hooks: [docs/site_hooks.py]
strict: true

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # The theme's fonts would come from Google.
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

plugins:
  - search:
      separator: '[\s\-_.,:=/()\[\]"`]+' # `max_model_len` then also finds `--max-model-len`.

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

# Paths are from the repository's root. The README's table has the same groups.
nav:
  - Overview: README.md
  - Get started:
      - docs/start.md
      - docs/from-vllm.md
  - Build a prompt:
      - docs/prompts.md
      - docs/chat.md
      - docs/images.md
      - docs/video.md
      - docs/audio.md
  - Choose what comes out:
      - docs/sampling.md
      - docs/scoring.md
  - Use it from Python, or in bulk:
      - docs/python.md
      - docs/batch.md
  - Run a server:
      - docs/server.md
      - docs/responses.md
      - docs/agents.md
      - docs/deployment.md
      - docs/observability.md
  - Work inside the model:
      - docs/reaching-in.md
      - docs/sessions.md
      - docs/hooks.md
  - Adapt and train:
      - docs/adapters.md
      - docs/encoders.md
      - docs/training.md
      - docs/trainers.md
  - Load a model:
      - docs/models.md
      - docs/quantization.md
      - docs/options.md
  - Make it fast:
      - docs/cpu.md
      - docs/accelerators.md
      - docs/speculation.md
      - docs/performance.md
  - Look something up:
      - docs/flags.md
      - docs/api.md
      - CHANGELOG.md
  - Change Intarsia:
      - docs/architecture.md
      - CONTRIBUTING.md

not_in_nav: |
  /tests/released/README.md
