site_name: tachyvox
site_description: Fast training, inference and scoring of medical-imaging models, as a MONAI bundle
site_dir: build/site
use_directory_urls: false  # so that the pages open from disk, without a server

# Each of these warnings fails the build.
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs  # comes with MkDocs
  highlightjs: false  # it would be fetched from another site
  navigation_depth: 2
extra_css: [style.css]
markdown_extensions:
  - toc: {permalink: true}

nav:
  - Overview: index.md
  - Tutorial:
      - tutorial/hippocampus.md
      - tutorial/notebooks.md
  - How-to guides:
      - how-to/install.md
      - how-to/prepare-data.md
      - how-to/train.md
      - how-to/predict.md
      - how-to/correct.md
      - how-to/evaluate.md
      - how-to/share.md
      - how-to/pacs.md
      - how-to/partial-labels.md
      - how-to/classify.md
      - how-to/photographs.md
      - how-to/bids.md
      - how-to/reconstruct.md
      - how-to/gpus.md
      - how-to/track.md
      - how-to/troubleshooting.md
      - how-to/from-nnunet.md
      - how-to/from-ivadomed.md
      - how-to/extend.md
      - how-to/add-a-task.md
  - Reference:
      - reference/commands.md
      - reference/settings.md
      - reference/python.md
      - reference/layouts.md
      - reference/formats.md
      - reference/structures.md
      - reference/models.md
      - reference/plans.md
      - reference/files.md
      - reference/scores.md
      - reference/reports.md
      - reference/quality.md
      - reference/glossary.md
  - Explanation:
      - explanation/planning.md
      - explanation/splits.md
      - explanation/repeatability.md
      - explanation/cache.md
      - explanation/gpus.md
      - explanation/performance.md
      - explanation/architecture.md
