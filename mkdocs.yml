site_name: trl_agents
site_description: Train LLM agents on long, sparse-reward tasks with Hugging Face TRL.
strict: true
exclude_docs: "*.py"
hooks: [docs/settings_tables.py]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}
markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            merge_init_into_class: true
            docstring_options: {warnings: false}
nav:
  - index.md
  - first-agent.md
  - from-grpo.md
  - Environments: [your-environment.md, tools.md, environments.md, pocket.md]
  - Training: [training.md, watching.md, defaults.md, imitation.md, models.md, gpus.md, scaling.md, troubleshooting.md]
  - Methods: [shadow.md, ricol.md, ppo.md, extending.md]
  - After training: [evaluation.md, serving.md, report.md, viewer.md, chats.md, rollouts.md]
  - Figures: [results.md, performance.md]
  - Reference: [reference.md, settings.md, architecture.md]
