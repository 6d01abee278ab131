from tests.reading import read, refusal, said, write  # noqa: F401
