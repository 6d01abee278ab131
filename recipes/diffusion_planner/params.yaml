# What `make train RECIPE=diffusion_planner` runs on. A param that is left out has the preset's value.
format_version: 1
seed: 0
preset: small  # or full, the paper's size

data:
  path: null  # a log of auctions or of bidding; null is the simulated market
