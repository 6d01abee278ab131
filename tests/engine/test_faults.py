from pathlib import Path


def test_runs_killed_in_a_step_a_save_a_deletion_a_send_and_a_prune_end_as_an_unbroken_one(run_python):
    script = Path(__file__).parents[2] / "benchmarks/faults.py"
    arguments = "import runpy, sys; sys.argv[1:] = ['--kills=5', '--seed=1']"
    _, printed = run_python(f"{arguments}; runpy.run_path({str(script)!r}, run_name='__main__')")
    assert "| all | 5 | 5 |" in printed
