"""Study storage, and the reuse of stored runs."""

import shutil
from dataclasses import replace

import pytest

from bidders import Lin, Rand
from learners import Dqn
from rtbcore import InputError
from rtbcore.studies import Study, load_study
from tests import STORED, reference


def test_stored_runs_are_reused_only_for_same_data_and_settings(campaigns, tmp_path):
    def run_study(campaign=campaigns[0], agent=Lin(), **options):  # noqa: B008
        return Study.run(campaign, [agent, Rand()], seeds=3, out=tmp_path / "s", **options)

    first, second = run_study(), run_study()
    assert (first.reused, second.reused) == (0, 4)
    assert first.runs == second.runs == load_study(tmp_path / "s").runs
    assert first.summary_rows() == second.summary_rows()
    assert run_study(agent=Lin(b0=5)).reused == 3
    assert run_study(protocol="paper").reused == 0
    assert run_study(replace(campaigns[1], name="c0")).reused == 0
    for file in (tmp_path / "s" / "runs").iterdir():
        file.write_text(file.read_text().replace('"agent": "rand", "protocol"', '"agent": "rend", "protocol"'))
    assert (run_study().reused, run_study().runs) == (1, first.runs)


@pytest.mark.slow
def test_stored_run_with_changed_agent_file_is_rerun(campaigns, tmp_path, user_file, user_agent):
    def count_reused_runs():
        return Study.run(campaigns[0], [user_agent("Slow")()], seeds=1, out=tmp_path / "s", resume=True).reused

    assert [count_reused_runs(), count_reused_runs()] == [0, 1]
    user_file.write_text(user_file.read_text().replace("/ 10", "/ 20"))
    assert count_reused_runs() == 0


@pytest.mark.slow
def test_stored_run_is_reused_only_for_same_training_campaigns(campaigns, tmp_path):
    def count_reused_runs(campaigns, train_on_others=True):
        agents = [Dqn(updates=2), Lin()]
        return Study.run(campaigns, agents, seeds=1, train_on_others=train_on_others, out=tmp_path, jobs=1).reused

    assert [count_reused_runs(campaigns), count_reused_runs(campaigns)] == [0, 4]
    assert count_reused_runs(campaigns, train_on_others=False) == 2  # lin on both
    changed = replace(reference.make_random_campaign(2, 5000), name=campaigns[1].name)
    assert count_reused_runs([campaigns[0], changed]) == 1  # lin on the first


def test_load_study_opens_version_1_and_rejects_newer_version(tmp_path):
    directory = shutil.copytree(STORED / "study-v1", tmp_path / "s")
    study = load_study(directory)
    assert ([row["agent"] for row in study.summary_rows()], study.failures) == (["lin", "rand"], [])
    (directory / "study.json").write_text('{"version": 2}')
    with pytest.raises(InputError, match="version 2"):
        load_study(directory)


def test_study_in_directory_of_other_files_raises(campaigns, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(InputError, match="neither a study nor an empty directory"):
        Study.run(campaigns, [Lin()], out=tmp_path)
