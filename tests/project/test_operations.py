"""What docs/operations.md promises: the files for a platform team, the alerts, pruning, backups and erasure."""

import json
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import polars as pl
import pytest
from dvc.cli import main as dvc
from fastapi.testclient import TestClient
from projects import CATALOG, PATIENCE, REPOSITORY, catalog, interactions, retrain_here
from ruamel.yaml import YAML

import sidmill
from sidmill.catalog.hashes import strong_hashes
from sidmill.errors import GateError
from sidmill.project import champion, graph, noting_outcome, serve_status
from sidmill.project.pruning import remove, superseded
from sidmill.project.scaffold import PACKAGE, STARTER, create, upgrade
from sidmill.release.ledger import all_given
from sidmill.serving.app import create_app
from sidmill.serving.following import Follower
from sidmill.storage import file_hash

MANUAL = (REPOSITORY / "docs/operations.md").read_text()
FILES = PACKAGE / "project/starter"
ALERTS = FILES / "monitoring/alerts.yml"
SERVER, SCHEDULE = '{job="sidmill-server"}', '{job="sidmill-schedule"}'
SLOT, DAY = '{job="sidmill-server", slot="next"}', 86_400
# Each minute's values in promtool's notation, with each figure just within its limit.
HEALTHY = {
    f"up{SERVER}": "1+0x60",
    f"up{SCHEDULE}": "1+0x58 0 1",
    f"sidmill_night_age_seconds{SCHEDULE}": f"{DAY}+60x60",
    f"sidmill_night_refused{SCHEDULE}": "0+0x60",
    f"sidmill_night_failed{SCHEDULE}": "0+0x60",
    'sidmill_requests_total{job="sidmill-server", status="200"}': "0+1000x60",
    'sidmill_requests_total{job="sidmill-server", status="503"}': "0+9x60",
    f"sidmill_refused{SERVER}": "0+0x55 1+0x4",
    'sidmill_items{job="sidmill-server", recommender="a"}': "80+0x60",
    f"sidmill_model_age_seconds{SERVER}": f"{2 * DAY}+60x60",
    f"sidmill_newest_event_age_seconds{SERVER}": f"{3 * DAY}+60x60",
    f"sidmill_history_keys_total{SLOT}": "0+100x60",
    f"sidmill_unknown_keys_total{SLOT}": "0+9x60",
    f"sidmill_lists_total{SLOT}": "0+100x60",
    f"sidmill_fallback_lists_total{SLOT}": "0+49x60",
    f"sidmill_short_lists_total{SLOT}": "0+9x60",
}
FAULTS = [
    ([], {}),
    (["SidmillScheduleDown"], {f"up{SCHEDULE}": "1+0x55 0+0x4"}),
    (["SidmillScheduleDown"], {f"up{SCHEDULE}": "1+0x40 stale"}),
    (["SidmillNightMissed"], {f"sidmill_night_age_seconds{SCHEDULE}": f"{30 * 3600}+60x60"}),
    (["SidmillNightRefused"], {f"sidmill_night_refused{SCHEDULE}": "0+0x59 1"}),
    (["SidmillNightFailed"], {f"sidmill_night_failed{SCHEDULE}": "0+0x59 1"}),
    (["SidmillServerDown"], {f"up{SERVER}": "1+0x55 0+0x4"}),
    (["SidmillServerErrors"], {'sidmill_requests_total{job="sidmill-server", status="503"}': "0+11x60"}),
    (["SidmillSwapRefused"], {f"sidmill_refused{SERVER}": "0+0x45 1+0x14"}),
    (["SidmillModelOld"], {f"sidmill_model_age_seconds{SERVER}": f"{3 * DAY}+60x60"}),
    (["SidmillEventsOld"], {f"sidmill_newest_event_age_seconds{SERVER}": f"{4 * DAY}+60x60"}),
    (["SidmillUnknownKeys"], {f"sidmill_unknown_keys_total{SLOT}": "0+11x60"}),
    (["SidmillFallbacks"], {f"sidmill_fallback_lists_total{SLOT}": "0+51x60"}),
    (["SidmillShortLists"], {f"sidmill_short_lists_total{SLOT}": "0+11x60"}),
    ([], {f"sidmill_{name}_total{SLOT}": "0+3x60" for name in ("lists", "fallback_lists", "short_lists")}),  # too few
]


def tool(name, *arguments, **options):
    if not (program := shutil.which(name) or shutil.which(name, path=Path(sys.prefix, "node_modules/.bin"))):
        pytest.skip(f"needs {name}, which .ci/run installs")
    return subprocess.run([program, *arguments], capture_output=True, text=True, **options)


def given(release):
    return set(all_given(release).select("key", "a", "b", "c").rows())


def follow_the_manual(project, heading, status=0):
    """Run the commands under a heading, in one shell."""
    section = MANUAL.partition(f"## {heading}\n")[2].partition("\n## ")[0]
    script = "".join(re.findall(r"```sh\n(.*?)```", section, re.DOTALL))
    return project.run("sh", "-ec", f'make() {{ command make "$@" VENV={project.venv}; }}\n{script}', status=status)


def test_promtool_fires_each_alert_for_its_own_fault_alone_and_the_manual_has_it(tmp_path):
    cases = [
        {
            "input_series": [{"series": name, "values": values} for name, values in (HEALTHY | fault).items()],
            "promql_expr_test": [
                {
                    "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                    "eval_time": "60m",
                    "exp_samples": [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in alerts],
                }
            ],
            "interval": "1m",
        }
        for alerts, fault in FAULTS
    ]
    (tmp_path / "cases.yml").write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": cases}))
    for arguments in [
        ("test", "rules", tmp_path / "cases.yml"),
        ("check", "config", ALERTS.with_name("prometheus.yml")),
    ]:
        done = tool("promtool", *arguments)
        assert done.returncode == 0, done.stdout + done.stderr
    names = set(re.findall(r"alert: (\w+)", ALERTS.read_text()))
    assert names == {name for alerts, _ in FAULTS for name in alerts} == set(re.findall(r"`(Sidmill\w+)`", MANUAL))


def test_the_last_nights_outcome_is_served_from_whichever_clone_it_ran_in(tmp_path, monkeypatch):
    def figures():
        text = httpx.get(url, trust_env=False, timeout=PATIENCE).text
        return [float(re.search(rf"\nsidmill_night_{name} (.*)", text)[1]) for name in ("refused", "failed")]

    monkeypatch.setenv("SIDMILL_STATUS", "")
    monkeypatch.setenv("DVC_ROOT", str(tmp_path / "worker"))
    monkeypatch.setattr("sidmill.project.status.log.info", (said := []).append)
    serve_status()
    url = said[0].split()[-1]
    assert figures() == [0, 0]
    monkeypatch.setenv("DVC_ROOT", str(tmp_path / "clone"))
    for error, expected in [(GateError, [1, 0]), (OSError, [0, 1])]:
        with pytest.raises(error), noting_outcome():
            raise error
        assert figures() == expected
    with noting_outcome():
        pass
    assert (figures(), (tmp_path / "clone").exists()) == ([0, 0], False)
    monkeypatch.setenv("SIDMILL_METRICS", "4300")
    with pytest.raises(sidmill.InputError, match="Give a host and a port"):
        serve_status()


def test_init_and_upgrade_add_the_platforms_files_and_keep_any_of_the_users(released_2, tmp_path):
    for folder, act in [(tmp_path / "new", create), (released_2 / "project", upgrade)]:
        folder.mkdir(exist_ok=True)
        (folder / "README.md").write_text("mine")
        act(folder)
        assert [name for name in STARTER if (folder / name).read_bytes() != (FILES / name).read_bytes()] == [
            "README.md"
        ]
        (folder / "compose.yaml").unlink()
        assert (upgrade(folder), (folder / "README.md").read_text()) == ([], "mine")


def test_the_dockerfile_passes_a_linter():
    done = tool("dockerfile-utils", "lint", "--json", FILES / "Dockerfile")
    assert (done.returncode, json.loads(done.stdout)) == (0, [])


def test_compose_needs_a_token_publishes_on_loopback_and_keeps_the_data_from_the_server(tmp_path):
    def config(**secrets):
        no_engine = {"DOCKER_HOST": f"unix://{tmp_path}/none", "HOME": str(tmp_path)}
        return tool("docker-compose", "--file", FILES / "compose.yaml", "config", env=no_engine | secrets)

    assert "SIDMILL_TOKEN is missing" in config().stderr
    services = YAML(typ="safe").load(config(SIDMILL_TOKEN="sesame").stdout)["services"]
    assert {port["host_ip"] for each in services.values() for port in each["ports"]} == {"127.0.0.1"}
    (mount,) = [each for each in services["server"]["volumes"] if each["type"] == "bind"]
    assert (Path(mount["source"]).name, mount["read_only"]) == ("releases", True)


@pytest.mark.parametrize("seed", range(20))
def test_no_promotions_and_rollbacks_make_pruning_lose_an_id_or_a_recent_champion(seed):
    """Each release gives out one ID, its own name. `accounts` has those that it holds, in use or reserved."""
    rng, keep = random.Random(seed), 1 + seed % 4
    history, accounts, on_disk = [0], {0: {0}}, {0}
    for name in range(1, 80):
        if rng.random() < 0.3:
            history.append(rng.choice(sorted(on_disk)))
            continue
        on_disk -= superseded(history, accounts[history[-1]] - {history[-1]}, keep)
        assert on_disk >= set(list(dict.fromkeys(reversed(history)))[:keep])
        accounts[name] = {name}.union(*(accounts[each] for each in on_disk))
        assert accounts[name] == set(accounts)
        history.append(name)
        on_disk.add(name)
    assert len(on_disk) < len(accounts)


def test_old_releases_leave_the_project_dvcs_cache_and_mlflow_but_their_ids_and_the_inputs_stay(inside, caplog):
    def night(first):
        catalog(400 + first).slice(first).write_parquet(CATALOG)
        graph.add(Path(CATALOG))
        inputs.append(file_hash(inside / CATALOG))
        assert retrain_here().status == "promoted"
        made.append(inside.agreed_champion())

    def kept():
        return {path.name[:12] for path in Path("releases").glob("[0-9a-f]" * 12 + "*")}

    def copies(content, folder):
        return sum(path.is_file() and path.read_bytes() == content for path in (inside / folder).rglob("*"))

    inside.set({"prune.keep_releases": 1, "retrain.max_drift": 1})
    made, inputs, prepared = [], [], (inside / "data/prepared/items.parquet").read_bytes()
    assert copies(prepared, ".dvc/cache") == 1
    own_stage = ["--name", "export", "--deps", "params.yaml", "--outs", "export.csv", "printf mine > export.csv"]
    assert dvc(["stage", "add", "--quiet", "--run", *own_stage]) == 0
    Path("dvc.lock").unlink()  # as if the stages had run again
    champion.promote(sidmill.load("data/release"))
    night(1)
    inside.commit()
    night(2)
    inside.commit()
    inside.run("git", "tag", "for-good", "HEAD~")
    champion.roll_back()
    for first in (3, 4):
        night(first)
    assert kept() == {each.name for each in made}  # the nights have pruned the one before them
    assert inside.run("make", "prune").count("is deleted") == 2
    assert champion.roll_back().name == made[2].name
    assert kept() == {each.name for each in made[2:]}
    assert given(made[0]) | given(made[1]) <= given(made[2])

    indexes = [each.file("index.json") for each in made]
    assert [copies(index, ".dvc/cache") for index in indexes] == [1, 0, 1, 1]  # the first has a tag
    assert [copies(index, "mlartifacts") > 0 for index in indexes] == [False, False, True, True]
    assert set(inputs) <= {file_hash(path) for path in Path(".dvc/cache").rglob("*") if path.is_file()}
    assert [copies(content, ".dvc/cache") for content in (prepared, b"mine")] == [0, 1]
    assert dvc(["status", "--quiet", *map(str, Path("releases").glob("*.dvc"))]) == 0

    Path("broken.dvc").write_text("[")
    inside.run("sh", "-ec", "git add broken.dvc; git commit -m a; git branch broken; git rm broken.dvc")
    remove([Path("releases", made[3].name)])
    assert "Its cache keeps its copies" in caplog.text and copies(indexes[3], ".dvc/cache") == 1


def test_the_manuals_steps_erase_a_customer_from_every_file_and_restore_a_backup(inside):
    key, hashed = "17850", strong_hashes(pl.Series(["17850"]))[0]

    def holders():
        found = set()
        for path in filter(Path.is_file, [*Path().glob("[!v]*/**/*"), Path("mlflow.db")]):
            if path.parts[0] not in (".venv", ".git") and (content := path.read_bytes()):
                users = pl.read_parquet(content).get_column("hash", default=None) if content[:4] == b"PAR1" else None
                if f"\n{key},".encode() in content or (users is not None and hashed in users.cast(pl.UInt64)):
                    found.add("/".join(path.parts[:2]))
                found |= {"a model"} if content == learnt else set()
        return found

    log = interactions().with_columns(pl.col("user").replace(7, int(key)))
    log.write_csv("data/raw/log.csv")
    champion.promote(sidmill.load("data/release"))
    inside.set({"data.interactions": "data/raw/log.csv", "recommender.keep": True, "recommender.epochs": 1})
    inside.set({"retrain.max_drift": 1})
    graph.add(Path("data/raw/log.csv"))
    inside.run("dvc", "repro", "--single-item", "prepare")
    assert retrain_here().status == "promoted"
    first, learnt = inside.agreed_champion(), (inside / "releases/recommender/retriever.safetensors").read_bytes()
    assert holders() == {"data/raw", "data/prepared", ".dvc/cache", "a model"}
    assert "8 row(s) still have" in follow_the_manual(inside, "Erasing a customer", status=2)

    log.filter(pl.col("user") != int(key)).write_csv("data/raw/log.csv")
    follow_the_manual(inside, "Erasing a customer")
    assert holders() == set()
    second = inside.agreed_champion()
    assert (second.manifest["parent"], len(list(Path("releases").glob("*.dvc")))) == (first.name, 2)
    assert given(first) <= given(second)
    (weights,) = Path("mlartifacts").rglob("retriever.safetensors")  # and not the stage's, which was fine-tuned
    assert file_hash(weights) == file_hash(Path("releases/recommender", weights.name))

    assert f"The champion stays {second.name}" in follow_the_manual(inside, "Back up and restore")
    restored = inside.folder.parent / "restored/releases"
    client = TestClient(create_app(Follower(restored / "champion", restored / "recommender")))
    assert client.post("/recommend", json={"histories": [["item-1"]]}).json()["release"] == second.name
    served = set(re.findall(r"\n(sidmill_\w+)", client.get("/metrics").text))
    assert set(re.findall(r"sidmill_(?!night)\w+", ALERTS.read_text())) <= served
