site_name: jtrain
site_description: One functional JAX training core, with a recipe for each model family
strict: true # Any warning, such as one for a broken link, fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
hooks: [docs/site_files.py]
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md]

theme:
  name: material
  font: false # The default fonts would be fetched from Google by every reader.
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight]
  icon:
    logo: material/train

extra_css: [docs/site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}} # The anchors that Git hosts make.

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            extensions: [docs/doctest_fences.py]
            filters: ["!^_"]
            heading_level: 2
            members_order: [__all__, source]
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            show_symbol_type_heading: true

nav:
  - Home: README.md
  - Start:
      - docs/installing.md
      - docs/troubleshooting.md
      - docs/results.md
      - docs/reproduction.md
  - OCR:
      - docs/ocr.md
      - docs/ocr-data.md
      - docs/latin-print.md
      - docs/ppocr.md
      - docs/pages.md
      - docs/ocr-confidence.md
      - docs/ocr-export.md
      - docs/vietocr.md
  - Other recipes:
      - docs/classify.md
      - docs/classify-data.md
      - docs/caption.md
      - docs/caption-data.md
      - docs/clevr.md
      - docs/clevr-data.md
      - docs/clevr-tasks.md
      - docs/clevr-probe.md
      - docs/layout.md
      - docs/layout-data.md
      - docs/csg.md
      - docs/csg-data.md
      - docs/mlp.md
  - Research:
      - docs/own-loop.md
      - docs/own-recipe.md
      - docs/layers.md
      - docs/tools.md
      - docs/serving.md
  - Scale:
      - docs/scaling.md
      - docs/hosts.md
      - docs/large-models.md
      - docs/large-data.md
      - docs/input.md
      - docs/compiling.md
  - Reference:
      - docs/configuration.md
      - docs/data.md
      - docs/runs.md
      - docs/trust.md
      - docs/python.md
      - docs/api.md
      - Config keys:
          - Every config: docs/keys/core.md
          - OCR: docs/keys/ocr.md
          - Classification: docs/keys/classify.md
          - Captioning: docs/keys/caption.md
          - CLEVR: docs/keys/clevr.md
          - Layout: docs/keys/layout.md
          - CSG: docs/keys/csg.md
          - MLP: docs/keys/mlp.md
  - Project:
      - CHANGELOG.md
      - CONTRIBUTING.md
      - docs/architecture.md
