# What the pipeline runs on. A param that is left out has its default, but DVC needs every heading to stay.
format_version: 2
seed: 0
preset: null  # lcrec gives LC-Rec's settings, wherever this file does not give its own

data:
  path: null  # your catalog, such as data/raw/items.csv; null is the MovieLens demo
  interactions: null  # a table of user, item and time; demo is the demo's ratings
  as_of: null  # a date at which to cut the interactions and the demo catalog

encoder:
  name: sentence-transformers/all-MiniLM-L6-v2  # on the hub, or a folder; unused if the catalog holds vectors

prepare:
  holdout: 0.02  # the share of items that training never sees

model:  # the catalog's size chooses `kind` and `codebook_sizes`, unless you set them here
  prefix_columns: []  # such as [market, category]: each gives a leading token

train:
  epochs: null  # null fits them to the catalog and the codebooks
  batch_size: null  # likewise
  lr: 0.001

release:
  select: best-loss  # or best-collision
  previous: null  # the release whose IDs to keep; promotion sets it to the champion
  max_churn: 0.05  # the share of old items whose ID may change
  max_retired: 0.25  # the share of old items that a catalog may lack

recommender:
  keep: false  # true trains a recommender, which is promoted with each release
  audit:
    seeds: []  # [0] adds a stage that judges the IDs by training a retriever on the interactions
    random_ids: false  # true also trains it on random IDs, as a baseline

runtime:
  device: auto  # CUDA, then MPS, then the CPU
  workers: 1

tracking:
  project: null  # names the experiment and the model on a shared MLflow server

prune:
  keep_runs: 3  # the finished runs whose checkpoints stay in work/

retrain:
  cron: 0 3 * * *  # in UTC, for `make schedule` and `make deploy`
  notify: null  # a Prefect block, such as slack-webhook/ml, that hears of a refusal or failure
  max_drift: 0.01  # up to this, new items are appended with no training
  tolerances:  # by how much a retrained release may score below the champion
    explained_variance: 0.01
    neighbour_recall: 0.01

sweep:  # `make sweep` tries every combination
  model:
    kind: [rqvae, rqkmeans]
    codebook_sizes: [[64, 64, 64], [256, 256, 256]]
