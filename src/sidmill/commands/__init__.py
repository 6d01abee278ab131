"""One module for each thing that a user asks for. None imports DVC, Prefect or MLflow."""
