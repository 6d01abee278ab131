"""The sources of candidates. To add one, write a `Source` in a file of this folder, and list it here."""

from sidmill.recommender.sources.affinity import Affinity
from sidmill.recommender.sources.content import Content
from sidmill.recommender.sources.contract import Source
from sidmill.recommender.sources.cooccurrence import Cooccurrence
from sidmill.recommender.sources.factors import Factors
from sidmill.recommender.sources.popularity import Popularity
from sidmill.recommender.sources.repeats import Repeats
from sidmill.recommender.sources.retriever import Retriever

# They propose in this order, and each sees the proposals of those before it.
SOURCES: tuple[type[Source], ...] = (Retriever, Cooccurrence, Content, Popularity, Repeats, Factors, Affinity)
