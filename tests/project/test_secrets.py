import io

from projects import Project, catalog

from tests.website import website

WORD = "hunter2"


def test_dvc_never_sees_a_secret_and_a_variable_takes_its_place(tmp_path):
    project = Project.checkout(tmp_path / "project")
    catalog().write_parquet(content := io.BytesIO())
    with website() as site:
        site.pages["/items.parquet"] = [content.getvalue()]
        project.set({"data.path": f"{site.url}/items.parquet?sig={WORD}"})
        said = project.run("dvc", "repro", "prepare", status=255)
        assert f"params.yaml, data.path: {site.url}/items.parquet?*** holds a password" in said
        assert not site.asked

        project.set({"data.path": f"{site.url}/items.parquet?$SIGNATURE"})
        project.environment |= {"SIGNATURE": f"sig={WORD}", "no_proxy": "127.0.0.1"}
        said += project.run("dvc", "repro", "prepare")
    assert site.asked[-1][0] == f"/items.parquet?sig={WORD}"
    assert project.read("dvc.lock")["stages"]["prepare"]["params"]["params.yaml"]["data"]["path"].endswith("$SIGNATURE")
    assert WORD not in said
    files = [project / "dvc.lock", *(project / "data").rglob("*"), *(project / ".dvc").rglob("*")]
    assert not [file for file in files if file.is_file() and WORD.encode() in file.read_bytes()]
