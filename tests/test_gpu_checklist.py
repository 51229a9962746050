"""The command that runs all that needs a GPU, within a time limit."""

from benchmarks.gpu.checklist import run_jobs


def test_finished_jobs_are_kept_and_a_stopped_one_is_tried_again(tmp_path):
    flag = tmp_path / "go"
    waits = f"import os, time\nwhile not os.path.exists({str(flag)!r}): time.sleep(0.01)"
    jobs = {"good": ["-c", "print('figure')"], "bad": ["-c", "1 / 0"]}
    assert run_jobs(jobs, tmp_path, 600) == {"good": "passed", "bad": "failed"}
    jobs = {"good": ["-c", "1 / 0"], "endless": ["-c", waits], "later": ["-c", ""]}
    assert run_jobs(jobs, tmp_path, 0.2) == {"good": "passed", "endless": "failed", "later": "waiting"}
    assert set(run_jobs({"quick": ["-c", ""], "slow": ["-c", waits]}, tmp_path, 1).values()) >= {"waiting"}
    flag.touch()
    assert run_jobs({"slow": ["-c", waits]}, tmp_path, 600) == {"slow": "passed"}
    assert (tmp_path / "good.passed.log").read_text() == "figure\n"
