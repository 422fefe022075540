import threading

import pytest

from oracle.targets.torch import cores


@pytest.fixture
def idle_teams_after(tmp_path, monkeypatch):
    """Lets the thread run and queue for so many seconds more, and gives the threads that lead idle teams."""
    statistics, totals, before = tmp_path / "schedstat", [0, 0], set(threading.enumerate())
    monkeypatch.setattr(cores, "_SCHEDULER_STATISTICS", statistics)
    monkeypatch.setattr("torch.get_num_threads", lambda: 2)
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    for name in cores._USERS_CHOICES:
        monkeypatch.delenv(name, raising=False)
    sharing = cores.CoreSharing()

    def after(running, waiting):
        totals[:] = totals[0] + int(running * 1e9), totals[1] + int(waiting * 1e9)
        statistics.write_text(f"{totals[0]} {totals[1]} 7\n")
        sharing.adapt()
        return set(threading.enumerate()) - before

    return after


def test_idle_teams_come_with_a_crowd_and_go_some_time_after_it(idle_teams_after):
    assert not idle_teams_after(1, 0.01)
    teams = idle_teams_after(1, 1)
    assert len(teams) == 2 and idle_teams_after(1, 1) == teams
    idle_teams_after(0.5, 0)
    assert idle_teams_after(1, 1) == teams
    idle_teams_after(5, 0)
    for leader in teams:
        leader.join(10)
        assert not leader.is_alive()


def test_the_users_own_wait_policy_is_left_alone(idle_teams_after, monkeypatch):
    monkeypatch.setenv("OMP_WAIT_POLICY", "ACTIVE")
    assert not idle_teams_after(1, 1)
