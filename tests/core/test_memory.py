import psutil
import pytest

from cgd_jax._core.memory import control_group_limits, memory_limit


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"memory.max": "1000"}),
        ("0::/slurm/job", {"slurm/memory.max": "1000", "slurm/job/memory.max": "max"}),
        ("5:cpu:/\n4:memory:/docker/hidden", {"memory/memory.limit_in_bytes": "1000"}),
    ],
)
def test_a_containers_memory_limit_is_found(membership, files, tmp_path):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert control_group_limits(tmp_path / "membership", tmp_path) == [1000]


def test_the_limit_is_at_most_the_machines_memory():
    assert 0 < memory_limit() <= psutil.virtual_memory().total
