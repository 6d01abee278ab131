# The stage that `recommender.keep` adds to the pipeline. `make train` wrote this file, and leaves it alone from now on.
# `dvc repro recipes/recommender/dvc.yaml` runs it without Prefect.
stages:
  recommender:
    desc: Train the recommender to keep, fine-tuning that of the parent release.
    wdir: ../..
    cmd: exec sh pipelines/stage.sh recommender
    deps:
      - data/prepared
      - data/release
      - src/sidmill/addresses.py
      - src/sidmill/catalog
      - src/sidmill/embed
      - src/sidmill/engine
      - src/sidmill/hardware.py
      - src/sidmill/ids.py
      - src/sidmill/item_numbers.py
      - src/sidmill/migrate
      - src/sidmill/params
      - src/sidmill/progress.py
      - src/sidmill/recommender
      - src/sidmill/release
      - src/sidmill/search
      - src/sidmill/tables
      - src/sidmill/tiles.py
      - src/sidmill/tokenizer
    params: [seed, prepare, recommender, release.previous, runtime.workers]
    outs: [data/recommender]
