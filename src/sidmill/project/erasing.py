"""`make erase`: once a customer's rows are out of the user's files, the copies that the project made of them go too.

It checks the files, has the flow promote a champion that was trained afresh, and then deletes all that is older.
docs/operations.md#erasing-a-customer lists each place.
"""

import logging
import shutil
from pathlib import Path

import polars as pl

from sidmill.catalog.interactions import read_log_table
from sidmill.catalog.items import Catalog
from sidmill.catalog.log_roles import find_roles
from sidmill.catalog.users import identities
from sidmill.engine.run import DESCRIPTION
from sidmill.errors import InputError, quoted
from sidmill.params import Params
from sidmill.project import champion, graph, layout, pruning, recommending
from sidmill.project.retrain import nothing_to_retrain
from sidmill.tracking import registry

log = logging.getLogger("sidmill")


def check_removed(params: Params, customer: str) -> None:
    """Refuse if the log has a row of theirs, even one that a filter or `data.as_of` leaves out."""
    if not (current := champion.champion()):
        raise InputError("There is no champion yet. Run `make retrain` first.")
    if params.data.interactions in (None, "demo"):
        raise InputError(f"{layout.PARAMS}, data.interactions: it names no file, so there is no log to erase from.")
    table = read_log_table(params.data)
    roles = find_roles(table, params.data, Catalog(current.table("ids")["key"]))
    column = roles.user or roles.session or roles.order
    if column is None:
        raise InputError(f"{table.path}: no column tells whose a row is. Name it in data.user_column.")
    rows, keys, _ = identities(table.column(column).cast(pl.String))
    if (place := keys.index_of(identities(pl.Series([customer]))[1][0])) is not None:
        raise InputError(
            f"{table.path}: {(rows == place).sum():,} row(s) still have {quoted(customer)} in {quoted(column)}. "
            "Remove them from your files, and run this again. Nothing is changed."
        )


def delete_the_past(params: Params) -> None:
    """All but the champion, and today's inputs and outputs."""
    if not (current := champion.champion()) or not nothing_to_retrain():
        raise InputError("The data has changed since the champion was made, so nothing is deleted. Run it again.")
    if (model := recommending.stored(current)) and model.provenance.previous:
        raise InputError("The champion's recommender comes from an older one, so nothing is deleted. Run it again.")
    pruning.delete_releases(params, set(current.manifest["predecessors"]) - {current.name})
    recommenders = {path.with_suffix("") for path in layout.RELEASES.glob("*.recommender.dvc")}
    pruning.remove(sorted(recommenders - {recommending.model_folder(current.name)}))
    # The stage recommender has fine-tuned the old champion's, and given that an alias in MLflow.
    shutil.rmtree(layout.RECOMMENDER, ignore_errors=True)
    Path("recipes/recommender/dvc.lock").unlink(missing_ok=True)
    if not (store := layout.open_store(params)).shared:
        models = recommending.model_registry(store)
        fresh = registry.aliased(models, registry.CHAMPION) if model else None
        registry.delete_versions(models, lambda each: not fresh or each.number != fresh.number, even_aliased=True)
    for run in layout.work().glob(f"*/{DESCRIPTION}"):
        shutil.rmtree(run.parent)
    graph.keep_only_workspace()
    log.info(f"Only release {current.name} and today's data are left. See docs/operations.md for other machines.")
