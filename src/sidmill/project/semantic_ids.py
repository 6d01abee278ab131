"""What semantic IDs add to the pipeline: a parent release, and the stages assign, recommend and recommender."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sidmill.engine.run import Record, Result
from sidmill.migrate.params import check_current
from sidmill.params import Params, parse
from sidmill.project import layout, recommending, reports
from sidmill.project.champion import previous_release
from sidmill.project.pipeline import BEST, FORMAT_VERSION, Pipeline
from sidmill.project.scaffold import ensure_graph, rename_params
from sidmill.release.files import TOKENIZER, read_tokenizer, write_tokenizer
from sidmill.release.lineage import PREFIX, Lineage, item_prefixes
from sidmill.release.release import MODEL, load
from sidmill.stages.parent import checked_lineage
from sidmill.stages.prepare import Prepared, prepare
from sidmill.storage import atomic, read_json, write_json
from sidmill.tables.files import fetch
from sidmill.tables.folders import is_glob, list_files
from sidmill.tracking import registry
from sidmill.tracking.registry import Model
from sidmill.tracking.store import Store

log = logging.getLogger("sidmill")


def load_prepared(params: Params) -> Prepared:
    """The output of the stage prepare, or the same made afresh if only `model.prefix_columns` has changed since.

    DVC refuses a dependency on a param that a params file leaves out, and most leave this one out.
    """
    prepared = Prepared.load(layout.PREPARED)
    held = tuple(name.removeprefix(PREFIX) for name in prepared.items.columns if name.startswith(PREFIX))
    return prepared if held == params.model.prefix_columns else prepare(params, parent=previous_release(params))


class SemanticIdsPipeline(Pipeline):
    STAGES = ("prepare", "train", "assign", "evaluate", "recommend", "recommender", "prune")
    params: Params

    def __init__(self) -> None:
        layout.check_project()
        rename_params()
        super().__init__(Path(), Path("data"), layout.work())

    def summary(self) -> str:
        from sidmill.evaluate.summary import summary

        release = load(layout.RELEASE)
        lines = [
            summary(release, release.metrics),
            f"\nThe IDs are in {layout.RELEASE}/index.json. Open {layout.RELEASE}/report.html to browse them.",
            "  make ui            compare runs and see the registered models, in MLflow",
            "  make tensorboard   see the curves",
            "This is not the champion yet. `make retrain FORCE=1` gates and promotes it."
            if layout.CHAMPION.is_symlink()
            else "  make retrain       promote this release, and from then on keep its IDs as the catalog changes",
        ]
        return "\n".join(lines)

    def _parse(self, values: Mapping[str, Any]) -> Params:
        check_current(values, str(self.params_file))
        return parse(values, str(self.params_file))

    def _graphs(self) -> list[Path]:
        if not self.params.recommender.keep:
            return [layout.GRAPH]
        return [ensure_graph("recommender"), layout.GRAPH]

    def _link_inputs(self) -> None:
        data = self.params.data
        given = {
            "catalog": data.path,
            "interactions": data.interactions,
            "queries": data.queries,
            "related": data.related,
        }
        paths, raw = {name: fetch(path) for name, path in given.items() if path}, layout.RAW.resolve()
        outside = {name: path for name, path in paths.items() if not path.resolve().is_relative_to(raw)}
        outside = {name: path for name, path in outside.items() if not raw.is_relative_to(path.resolve())}
        for name, path in list(outside.items()):
            if is_glob(path):
                root, files = list_files(outside.pop(name))
                outside |= {f"{name}/{file}": root / file for file in files}
        layout.link_files(layout.RAW / "linked", outside)

    def _lineage(self, prepared: Prepared) -> Lineage | None:
        parent = previous_release(self.params)
        return checked_lineage(self.params, prepared, parent, layout.home()) if parent else None

    def _prepare(self) -> None:
        for folder in filter(Path.is_dir, (layout.RAW / "linked").glob("*")):
            log.warning(f"`dvc repro` will miss a new file of the {folder.name} unless its folder is in {layout.RAW}.")
        prepare(self.params, parent=previous_release(self.params)).save(layout.PREPARED)

    def _fit(self, folder: Path) -> tuple[Result, Sequence[str]]:
        from sidmill.stages.train import train

        prepared = load_prepared(self.params)
        trackers = layout.open_trackers(self.params, {"data": prepared.inputs})
        lineage = self._lineage(prepared)
        trained = train(self.params, prepared, self.work, lineage, trackers)
        made = {
            key: value
            for key, value in prepared.origin(self.params).items()
            if key in ("encoder", "input_version", "sources", "columns")
        }
        made["prefixes"] = item_prefixes(prepared.items, lineage.parent if lineage else None)[1]
        for name, tokenizer in trained.tokenizers.items():
            write_json(folder / name / MODEL, {"format_version": FORMAT_VERSION, "name": name, **made})
            (folder / name / TOKENIZER).write_bytes(write_tokenizer(tokenizer))
        return trained.result, list(trained.tokenizers)

    def _assign(self) -> None:
        from sidmill.stages.assign import assign

        prepared = load_prepared(self.params)
        tokenizer = read_tokenizer((self.models / self.params.release.select / TOKENIZER).read_bytes())
        assign(self.params, prepared, tokenizer, self._lineage(prepared)).save(layout.ASSIGNED)

    def _report(self, history: Sequence[Record]) -> None:
        from sidmill.stages.evaluate import evaluate

        release = evaluate(self.params, Prepared.load(layout.PREPARED), load(layout.ASSIGNED), history)
        release.save(layout.RELEASE)
        reports.write_reports(self.reports, release, history, self._run()["best"])

    def _recommend(self) -> None:
        from sidmill.recommender.audit import audit_ids
        from sidmill.recommender.table import table

        release, interactions = load(layout.RELEASE), Prepared.load(layout.PREPARED).interactions
        trackers = layout.open_trackers(self.params, {"sidmill.judges": release.name})
        result = audit_ids(release, interactions, self.params, self.work, trackers)
        log.info(table(result, "recommender.audit"))
        reports.write_retrieval(layout.RECOMMEND, self.params.seed, release, result)
        self._publish()

    def _recommender(self) -> None:
        from sidmill.recommender.files import save_model
        from sidmill.recommender.report import report

        release, interactions = load(layout.RELEASE), Prepared.load(layout.PREPARED).interactions
        model = recommending.fit(self.params, release, interactions, previous_release(self.params))
        figures = recommending.figures(model)
        with atomic(layout.RECOMMENDER) as draft:
            save_model(model, draft / "model", report(model))
            write_json(draft / "metrics.json", {"format_version": FORMAT_VERSION, "release": release.name, **figures})
        recall = f", with a Recall@10 of {figures['recall_10']:.4f}" if figures else ""
        log.info(f"Recommender {model.name} is in {layout.RECOMMENDER / 'model'}{recall}.")
        self._publish()

    def _model(self, folder: Path) -> Model:
        release = load(layout.RELEASE)
        tags = {reports.RELEASE_TAG: release.name} if folder.name == self.params.release.select else {}
        return Model(folder, "tokenizer", reports.packages_for(release), tags=tags)

    def _describe(self, store: Store, run_id: str) -> None:
        release = load(layout.RELEASE)
        reports.log_release(store, run_id, release, layout.RELEASE, logged=self._run()["params"])
        store.log_metrics(
            run_id, reports.mean_retrieval(layout.RECOMMEND, self.params.recommender.audit.seeds, release)
        )
        if (scored := layout.RECOMMENDER / "metrics.json").exists():
            figures = read_json(scored, FORMAT_VERSION)
            if figures.pop("release") == release.name:
                version = recommending.register(store, run_id, layout.RECOMMENDER / "model", release.name, figures)
                registry.set_alias(recommending.model_registry(store), BEST, version)
