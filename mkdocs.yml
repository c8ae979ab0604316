site_name: jshard
site_description: Shard Flax models over GPU meshes.
site_dir: build/site

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - gpus.md
  - Shard a model:
      - rules.md
      - training.md
      - own-models.md
      - recognition.md
      - adopting.md
      - nn.md
      - examples.md
      - trainer.md
      - solver.md
      - inspect.md
      - tensor-parallelism.md
  - Scale up:
      - axes.md
      - long-context.md
      - experts.md
      - pipelines.md
  - Train from the command line:
      - command.md
      - data.md
      - chats.md
      - post-training.md
      - pretraining.md
      - long-runs.md
      - services.md
      - checkpoints.md
  - Use language models:
      - models.md
      - hugging-face.md
      - generation.md
      - policies.md
      - new-family.md
  - Make it fast:
      - overlap.md
      - speed.md
  - Reference:
      - api.md
      - glossary.md
      - results.md
  - Contribute:
      - architecture.md
      - development.md

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/api_sources.py]
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 2
            inherited_members: true
            separate_signature: true
            merge_init_into_class: true
            show_attribute_values: false
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false

exclude_docs: |
  *.py
  __pycache__/

# With --strict, each of these stops the build.
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
