import pytest

from sidmill import InputError
from sidmill.params import gather

CLEAN = "seed: 3\ntrain:\n  lr: 1e-2\nmodel:\n  codebook_sizes: [8, 9]\n"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        f"# réglages\n---\n\n{CLEAN}release:\n\n".encode(),
        b'{"seed": "3", "train": {"lr": 0.01}, "model": {"codebook_sizes": [8, 9]}}',
        b"seed: 3\ntrain.lr: .01\nmodel.codebook_sizes:\n- 8\n- 9\n",
    ],
)
def test_a_file_gives_the_same_params_however_it_was_saved(tmp_path, content):
    (tmp_path / "params.yaml").write_bytes(content)
    params = gather(tmp_path / "params.yaml").parse()
    assert (params.seed, params.train.lr, params.model.codebook_sizes) == (3, 0.01, (8, 9))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"train:\n\tlr: 1\n", "line 2: .*Indent with spaces"),
        (b"seed: 1\nseed: 2\n", 'line 2: .*duplicate key "seed"'),
        (b"seed:3", "space after the colon"),
        ("# é\nseed: 1".encode("cp1252"), "Save it as UTF-8"),
        (b"Train:\n  lr: 1\n", 'Did you mean "train"'),
        (b"lr: 1\n", 'Did you mean "train.lr"'),
        (b"train:\n  lr: 0,01\n", "train.lr: Input should be a valid number.*0,01"),
        (b"train:\n  optimizer: lion\n", "train.optimizer: .*'adamw'"),
        (b"model:\n  level_epochs: [0, 5]\n", "an epoch for every level"),
        (b"data:\n  as_of: 04/03/2010\n", "data.as_of: Write a date as 2016-12-31, not '04/03/2010'"),
        (b"format_version: 3\n", "Upgrade sidmill"),
        (b"seed: !!python/object/apply:os.getpid []\n", "not valid YAML"),
        (b"#" * 2**23, "over the limit"),
    ],
    ids=range(13),
)
def test_a_faulty_file_is_refused_in_one_line_with_the_cause(tmp_path, content, message):
    (tmp_path / "params.yaml").write_bytes(content)
    with pytest.raises(InputError, match=message) as refusal:
        gather(tmp_path / "params.yaml").parse()
    assert "\n" not in str(refusal.value)


def test_settings_win_over_the_file_and_the_file_over_its_preset(tmp_path):
    (tmp_path / "params.yaml").write_text("preset: lcrec\ntrain: {epochs: 7, lr: 0.5}\n")
    train = gather(tmp_path / "params.yaml", ["train.lr=1e-4"]).parse().train
    assert (train.lr, train.epochs, train.warmup_epochs) == (1e-4, 7, 50)
    with pytest.raises(InputError, match="give a key and a value"):
        gather(None, ["train.lr"])
