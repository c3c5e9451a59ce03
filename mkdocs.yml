site_name: ddp_bench
site_dir: dist/site
theme: readthedocs
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - Guides: [sweep.md, tuning.md, run.md, adaptive.md, ci.md, audit.md, pipelines.md, reports.md]
  - Look up: [glossary.md, reference.md, troubleshooting.md]
  - Background: [method.md, benchmarks.md, architecture.md]
