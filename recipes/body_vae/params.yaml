# What `make train RECIPE=body_vae` runs on. A param that is left out has the preset's value.
format_version: 1
seed: 0
preset: small  # or full, the paper's size

data:
  path: null  # an .npz of a skinned body and its posed meshes, or a folder of BVH files; null is a generated body
