import json
from pathlib import Path

from sidmill.project import champion, layout
from sidmill.release.files import checksum
from sidmill.tracking import registry


def test_an_old_champions_secret_is_not_sent_to_mlflow(released_2, monkeypatch):
    monkeypatch.chdir("project")
    assert not Path("mlflow.db").exists()
    file = layout.CHAMPION / "manifest.json"
    manifest = json.loads(file.read_text())
    manifest["params"]["data"]["path"] = "https://ann:hunter2@shop.test/items.csv?sig=hunter2"
    file.write_text(json.dumps(manifest | {"checksum": checksum(manifest)}))
    champion._tell_mlflow()
    assert registry.aliased(champion._store(), "champion").tags["sidmill.release"] == manifest["name"]
    holders = [each for each in Path().rglob("*") if each.is_file() and b"hunter2" in each.read_bytes()]
    assert {each.resolve() for each in holders} == {file.resolve()}
