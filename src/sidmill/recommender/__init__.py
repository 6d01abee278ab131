"""The recommender: sources propose candidates for a history, and a ranker scores them.

Start at `model.py`, which ranks, and `training.py`, which fits. With the retriever as its only source and no ranker,
the same model judges IDs, in `audit.py`. Its params are in `sidmill.params.recommender`.
"""
