"""The commands, flags, params, make targets, routes and Python names that the manual of 206f824 shows are still there.

One may leave these lists only with its upgrade step in CHANGELOG.md.
"""

import inspect
import pkgutil
import re
from pathlib import Path

import pytest
import typer.main

from sidmill.cli import app
from sidmill.engine.run import flatten
from sidmill.migrate.params import current
from sidmill.params import Params, overlay
from sidmill.recipes.models import built_in

REPOSITORY = Path(__file__).parents[2]

# Those under `project` are what the generated files of users' projects call.
COMMANDS = """
    fit: INPUT --out --interactions --previous --params --set
    add: RELEASE INPUT --out --retire --reassign --params --set
    diff: OLD NEW --json
    train: RECIPE --out --params --set
    lookup: RELEASE --item --id --text --limit --json
    audit: INDEX_OR_RELEASE --embeddings --interactions --recommend --params --set --json
    export: RELEASE --format --out --interactions --since --history --rows --params --set
    import: CHECKPOINT --embeddings --out --index --params --set
    serve: RELEASE --port --host --recommender
    recommend: MODEL KEY --history --interactions --out --release --top --params --set --json
    recommender fit: RELEASE --interactions --out --previous --params --set
    embed: SHARDS --out --params --set
    encode: RELEASE SHARDS --out --params --set
    init: DIR
    upgrade: DIR
    project stage: NAME --seed --recipe
    project prune: --dry-run --recipe
    project rollback: NAME
    project ui: --port
    project sweep:
    project replay:
"""
PARAMS = {
    "semantic_ids": """
        : seed format_version preset sweep
        train.: epochs steps batch_size accumulate items_per_epoch shuffle optimizer lr module_lr weight_decay
        train.: betas momentum clip precision schedule warmup_epochs warmup_steps milestones milestone_factor
        train.: schedule_every eval_every_epochs eval_every_steps patience log_every_steps
        train.ema.: decay start every
        train.init.: path step modules ignore strict
        train.module_init.: path step modules ignore strict
        checkpoint.: every_steps every_epochs every_seconds keep_newest keep_best
        runtime.: device workers launcher ray_address max_failures loader_workers progress
        tracking.: experiment project run_name tensorboard
        model.: kind codebook_sizes items_per_code prefix_columns sample_per_code kmeans_init kmeans_iterations
        model.: level_epochs reinit_every sinkhorn_epsilons sinkhorn_iterations revive anneal layers latent_size
        model.: dropout batch_norm loss codebook_update quantization_weight beta neighbour_weight router_up_to
        model.: kl_weights
        data.: path interactions as_of columns interaction_columns separator key_column first_key text_columns
        data.: vector_column sources user_column item_column history_column time_column time_format weight_column
        data.: event_weights repeated_keys incomplete_rows encoding
        encoder.: name revision max_tokens precision static prompt image_name image_revision version
        prepare.: holdout split collaborative_weight
        release.: select previous max_churn max_retired pinned reassign_edited
        retriever.: epochs lr width layers beam filter_seen random_ids
        recommend.: seeds keep
        recommender.: epochs lr width layers beam filter_seen new_item_boost
        prune.: keep_runs
        retrain.: cron max_drift notify max_added max_emptied max_lost_interactions max_recall_loss tolerances
    """,
    "body_vae": """
        data.: path gap frames vertices
        model.: encoder decoder correctives surface frame refine latent width joint_features basis
        loss.: vertex laplacian laplacian_ramp_steps kl kl_ramp_steps
    """,
    "dense_descriptors": """
        data.: path colour max_side crop warps
        model.: network width depth kernel
        loss.: unsupervised memory
        match.: rotations max_zoom max_tilt scales contrast refine
    """,
    "diffusion_planner": """
        data.: path encoding episodes validation test step_auctions budget_shares
        model.: history horizon width levels blocks noise_steps return_dropout weighted_loss
        plan.: requested_return guidance passes temperature candidates
    """,
    "trajectory": """
        data.: path test_scene episodes
        model.: embedding encoder decoder graph_layers heads head_width loss futures
        augment.: mirror scale noise noisy_share
    """,
}
# A callable is followed by the names of its arguments, with * before those that only a keyword gives.
PYTHON = """
    fit: vectors_or_path out * keys interactions previous params
    add: release items out * keys retire reassign params
    load: path
    InputError SidmillError:
    Release.keys Release.ids Release.name Release.metrics:
    Release.tokens: self key
    Release.key: self
    Release.encode: self vectors_or_texts
    Release.save Recommender.save: self path
    Recommender.fit: release interactions out previous params
    Recommender.load: path
    Recommender.on: self release
    Recommender.recommend: self histories k exclude among
    Trie: release tokenizer
    Trie.keys lm.IdMask.keys: self
    lm.add_tokens: release tokenizer model init
    lm.Decoder: release tokenizer model among
    lm.Decoder.recommend: self prompts k exclude among * beams renormalize batch_size
    lm.Decoder.mask: self inputs exclude among
    lm.export: release format out * interactions since history rows params
    engine.train: * identity
    engine.prune: work keep_runs protect dry_run
    engine.Headline engine.Rows engine.RunParams engine.TrainParams engine.Watch:
    engine.Recipe.data engine.Recipe.initialize engine.Recipe.headline: self
    engine.Recipe.step: self batch progress
    engine.Recipe.evaluate engine.Recipe.pictures engine.Recipe.start_epoch: self progress
    engine.Recipe.inputs: params
    engine.sum_over_ranks engine.gather_over_ranks: tensor
    engine.rank_share: count
    recipes.load recipes.body_vae.obj.write_obj:
    project.open_pipeline: recipe
    project.Pipeline.is_current project.Pipeline.stages project.Pipeline.summary: self
    project.Pipeline.reproduce: self stage say
    project.plan_retrain: force
    project.gate: plan
    project.promote: outcome share
    project.push: message
    project.child_command: module
    project.sync_champion project.nothing_to_retrain project.source project.pull project.exclusive:
    project.run_command_line project.Plan project.Outcome project.Busy project.GateError project.Interrupted:
"""
TARGETS = "bench demo-recommend demo-retrain deploy help lint prune retrain rollback schedule sweep team"
TARGETS += " tensorboard test train ui worker"
ROUTES = {"get /health", "get /ids/{tokens}", "get /items/{key}", "post /encode", "post /recommend"}


def rows(text):
    """The words before and after the colon of each line."""
    return [(left.strip(), right.split()) for left, right in (line.split(":") for line in text.strip().splitlines())]


def test_commands_take_their_arguments_and_flags():
    root = typer.main.get_command(app)
    for name, words in rows(COMMANDS):
        command = root
        for word in name.split():
            command = command.commands[word]
        flags = {word for word in words if word.startswith("--")}
        assert flags <= {flag for each in command.params for flag in each.opts}, name
        assert sum(each.param_type_name == "argument" for each in command.params) >= len(words) - len(flags), name


def fields(section):
    for name, field in section.model_fields.items():
        yield name
        for inner in (field.annotation, *getattr(field.annotation, "__args__", ())):
            if hasattr(inner, "model_fields"):
                yield from (f"{name}.{key}" for key in fields(inner))


@pytest.mark.parametrize("recipe", PARAMS)
def test_each_param_is_known_or_is_migrated(recipe):
    is_main = recipe == "semantic_ids"
    known = set(fields(Params if is_main else built_in(recipe).Params))
    for key in (section + name for section, names in rows(PARAMS[recipe]) for name in names):
        values = overlay({}, {key: 1})
        assert flatten(current(values) if is_main else values).keys() <= known, key


def test_python_names_take_their_arguments():
    for names, arguments in rows(PYTHON):
        positional, _, keywords = (each.split() for each in " ".join(arguments).partition("*"))
        for name in names.split():
            found = pkgutil.resolve_name(f"sidmill.{name}")
            taken = list(inspect.signature(found).parameters) if arguments else []
            assert taken[: len(positional)] == positional and {*keywords} <= {*taken}, name


def test_make_has_its_targets():
    assert {*TARGETS.split()} <= {*re.findall(r"(?m)^([a-z-]+):", (REPOSITORY / "Makefile").read_text())}


@pytest.mark.usefixtures("released_2")
def test_the_server_has_its_routes():
    from fastapi.testclient import TestClient

    from sidmill.serving.app import create_app
    from sidmill.serving.following import Follower

    client = TestClient(create_app(Follower(Path("parent"))))
    paths = client.get("/openapi.json").json()["paths"]
    assert {f"{method} {path}" for path in paths for method in paths[path]} >= ROUTES
    assert client.get("/metrics").status_code == 200
