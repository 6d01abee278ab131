"""Whether a night's data is whole and its models good, as plain functions that need no DVC, Prefect or MLflow.

`releases.py` judges the catalog and the IDs, `log.py` the log, and `scores.py` the recommender.
`sidmill.project.retrain` calls them in the flow, and benchmarks/nights.py on a replayed log.
"""
