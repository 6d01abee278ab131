# The pipeline of the recipe NAME. `make train RECIPE=NAME` wrote this file, and leaves it alone from now on.
# `dvc repro recipes/NAME/dvc.yaml` runs it without Prefect.
vars:
  - stage: exec sh pipelines/stage.sh --recipe NAME

stages:
  prepare:
    desc: Read or generate the data, and split it.
    wdir: ../..
    cmd: ${stage} prepare
    deps:
      - recipes/NAME/linked
      - src/sidmill/catalog
      - src/sidmill/engine
      - src/sidmill/hardware.py
      - src/sidmill/params
      - src/sidmill/recipes
      - src/sidmill/tables
    params:
      - recipes/NAME/params.yaml: [seed, preset, data]
    outs: [data/recipes/NAME/prepared.safetensors]

  train:
    desc: Train, resuming from work/NAME/, and keep the best models.
    wdir: ../..
    cmd: ${stage} train
    deps:
      - data/recipes/NAME/prepared.safetensors
      - recipes/NAME/linked
      - src/sidmill/engine
      - src/sidmill/hardware.py
      - src/sidmill/params
      - src/sidmill/recipes
      - src/sidmill/stages/train.py
    params:
      - recipes/NAME/params.yaml:
    outs: [data/recipes/NAME/models]

  evaluate:
    desc: Judge the best model beside the baselines, and register it in MLflow.
    wdir: ../..
    cmd: ${stage} evaluate
    deps:
      - data/recipes/NAME/prepared.safetensors
      - data/recipes/NAME/models
      - src/sidmill/engine
      - src/sidmill/hardware.py
      - src/sidmill/params
      - src/sidmill/recipes
      - src/sidmill/stages/evaluate.py
    outs: [data/recipes/NAME/reports]

  prune:
    desc: Delete the checkpoints and runs in work/NAME/ that nothing needs any more.
    wdir: ../..
    cmd: ${stage} prune
    deps:
      - data/recipes/NAME/models
      - data/recipes/NAME/reports
    params: [prune]

metrics:
  - ../../data/recipes/NAME/reports/metrics.json

plots:
  - Training loss of NAME:
      x: step
      y: {../../data/recipes/NAME/reports/curves.json: loss}
