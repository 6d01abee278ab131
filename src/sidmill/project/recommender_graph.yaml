# The stage that `recommend.keep` adds to the pipeline. `make train` wrote this file, and leaves it alone from now on.
# `dvc repro recipes/recommender/dvc.yaml` runs it without Prefect.
stages:
  recommender:
    desc: Train the recommender to keep, continuing from that of the parent release.
    wdir: ../..
    cmd: exec sh pipelines/stage.sh recommender
    deps:
      - data/prepared
      - data/release
      - src/sidmill/catalog
      - src/sidmill/engine
      - src/sidmill/hardware.py
      - src/sidmill/ids/prefixes.py
      - src/sidmill/ids/tree.py
      - src/sidmill/params
      - src/sidmill/quantize
      - src/sidmill/recommender
      - src/sidmill/release
      - src/sidmill/stages/identity.py
      - src/sidmill/stages/recommend.py
      - src/sidmill/stages/recommender.py
    params: [seed, prepare, recommender, release.previous, runtime.workers]
    outs: [data/recommender]
