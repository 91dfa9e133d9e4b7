"""Saving takes a small share of a job's time. The clock here is simulated."""

import pytest

from winnow.store.saves import Saves, saving_speed


def simulate(folder, size_bytes, bytes_per_second, step_seconds, steps, trial_speed=None):
    """Return the times at which saves ended, each with the share of the job's time that saving had taken by then."""
    now, spent, ends = 0.0, 0.0, []

    def save(_):
        nonlocal now, spent
        now, spent = now + size_bytes / bytes_per_second, spent + size_bytes / bytes_per_second
        ends.append((now, spent / now))

    saves = Saves(folder, 60, lambda: now, lambda _: trial_speed or bytes_per_second)
    for _ in range(steps):
        now += step_seconds
        saves.offer(save, size_bytes)
    return ends


@pytest.mark.parametrize("bytes_per_second", [2e8, 3e9])
def test_saves_of_103_gb_never_take_more_than_a_twentieth(tmp_path, bytes_per_second):
    shares = [share for _, share in simulate(tmp_path, 103e9, bytes_per_second, 600, 61)]
    assert len(shares) >= 3 and max(shares) <= 0.05


def test_a_fast_disk_gets_its_first_large_save_as_soon_as_that_is_affordable(tmp_path):
    assert simulate(tmp_path, 103e9, 3e9, 60, 20)[0][0] == pytest.approx(20 * 103 / 3, abs=60)


def test_the_trial_write_leaves_no_file(tmp_path):
    assert saving_speed(tmp_path / "progress") > 0 and not any((tmp_path / "progress").iterdir())


def test_a_disk_slower_than_its_trial_is_misjudged_only_once(tmp_path):
    first, *later = (share for _, share in simulate(tmp_path, 1e9, 2e7, 10, 1000, trial_speed=2e8))
    assert first > 0.05 and later and max(later) <= 0.05


def test_cheap_saves_come_as_often_as_the_setting_says(tmp_path):
    assert [round(end) for end, _ in simulate(tmp_path, 1000, 1e6, 7, 20)] == [63, 126]


def test_clearing_deletes_the_saved_files_and_no_folder(tmp_path):
    saves = Saves(tmp_path)
    saves.save_record({"done": 1})
    (tmp_path / "layers").mkdir()
    assert saves.record() == {"done": 1}
    for cleared in (saves, Saves(), Saves(tmp_path / "absent")):
        cleared.clear()
    assert saves.record() == {} and [path.name for path in tmp_path.iterdir()] == ["layers"]


def test_a_damaged_record_is_reported_and_not_used(tmp_path, caplog):
    (tmp_path / "progress.json").write_text("{")
    assert Saves(tmp_path).record() == {} and "progress.json is damaged" in caplog.text
