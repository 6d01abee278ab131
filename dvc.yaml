# The one definition of the pipeline. `dvc repro` runs it, and the flows in pipelines/ make a task of each stage.
vars:
  - stage: exec sh pipelines/stage.sh

stages:
  prepare:
    desc: Read the catalog, embed its text and hold some items out.
    cmd: ${stage} prepare
    deps:
      - data/raw
      - src/sidmill/addresses.py
      - src/sidmill/catalog
      - src/sidmill/embed
      - src/sidmill/hardware.py
      - src/sidmill/ids.py
      - src/sidmill/item_numbers.py
      - src/sidmill/migrate
      - src/sidmill/params
      - src/sidmill/progress.py
      - src/sidmill/release
      - src/sidmill/search
      - src/sidmill/stages/identity.py
      - src/sidmill/stages/prepare.py
      - src/sidmill/tables
      - src/sidmill/tiles.py
      - src/sidmill/tokenizer/frozen.py
    params: [seed, data, encoder, prepare]
    outs: [data/prepared]

  train:
    desc: Train the tokenizer, resuming from work/, and keep the best-loss and best-collision models.
    cmd: ${stage} train
    deps:
      - data/prepared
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
      - src/sidmill/recipes/built_in.py
      - src/sidmill/release
      - src/sidmill/search
      - src/sidmill/stages/choice.py
      - src/sidmill/stages/identity.py
      - src/sidmill/stages/prepare.py
      - src/sidmill/stages/train.py
      - src/sidmill/tables
      - src/sidmill/tiles.py
      - src/sidmill/tokenizer
    params: [seed, preset, model, train, release, runtime.workers]
    outs: [data/models]

  assign:
    desc: Give every item an ID of its own.
    cmd: ${stage} assign
    deps:
      - data/prepared
      - data/models
      - src/sidmill/addresses.py
      - src/sidmill/catalog
      - src/sidmill/embed
      - src/sidmill/hardware.py
      - src/sidmill/ids.py
      - src/sidmill/item_numbers.py
      - src/sidmill/migrate
      - src/sidmill/params
      - src/sidmill/progress.py
      - src/sidmill/release
      - src/sidmill/search
      - src/sidmill/stages/assign.py
      - src/sidmill/stages/choice.py
      - src/sidmill/stages/identity.py
      - src/sidmill/stages/prepare.py
      - src/sidmill/tables
      - src/sidmill/tiles.py
      - src/sidmill/tokenizer
      - src/sidmill/version.py
    params: [seed, preset, data, encoder, prepare, model, train, release]  # the manifest records them all
    outs: [data/assigned]

  evaluate:
    desc: Score the IDs, write the finished release with its report, and log them to MLflow.
    cmd: ${stage} evaluate
    deps:
      - data/prepared
      - data/models
      - data/assigned
      - src/sidmill/addresses.py
      - src/sidmill/catalog
      - src/sidmill/embed
      - src/sidmill/engine
      - src/sidmill/evaluate
      - src/sidmill/hardware.py
      - src/sidmill/ids.py
      - src/sidmill/item_numbers.py
      - src/sidmill/migrate
      - src/sidmill/params
      - src/sidmill/progress.py
      - src/sidmill/project/reports.py
      - src/sidmill/recipes/built_in.py
      - src/sidmill/release
      - src/sidmill/search
      - src/sidmill/stages/evaluate.py
      - src/sidmill/stages/identity.py
      - src/sidmill/stages/prepare.py
      - src/sidmill/tables
      - src/sidmill/tiles.py
      - src/sidmill/tokenizer
      - src/sidmill/version.py
    outs: [data/release, data/reports]

  recommend:
    foreach: ${recommender.audit.seeds}  # none by default
    do:
      desc: Train a generative retriever on the IDs, and score it beside baselines.
      cmd: ${stage} recommend --seed ${item}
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
      params: [prepare, recommender.audit, runtime.workers]
      metrics: ["data/recommend/seed-${item}.json"]

  prune:
    desc: Delete the checkpoints and runs in work/ that nothing needs any more.
    cmd: ${stage} prune
    deps:
      - data/models
      - data/reports
      - src/sidmill/engine/pruning.py
      - src/sidmill/engine/retention.py
    params: [prune]

metrics:
  - data/reports/metrics.json

plots:
  - Held-out loss:
      x: epoch
      y: {data/reports/curves.json: loss}
  - Collisions before assignment:
      x: epoch
      y: {data/reports/curves.json: collision_rate}
  - Items per code, busiest first:
      x: rank
      y: {data/reports/code_use.json: [first_level, last_level]}
      y_label: items
