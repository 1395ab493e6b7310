import math

import pytest

from linlap.runtime import devices

import trained

V1 = {"memory/memory.limit_in_bytes": 1000, "memory/memory.usage_in_bytes": 400}
V2 = {"memory.max": 1000, "memory.current": 400}


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", V2, 600),
        ("0::/", V2 | {"memory.max": "max"}, math.inf),
        ("0::/", V2 | {"memory.current": 1001}, 0),
        ("0::/", V2 | {"memory.stat": "anon 100\nactive_file 100\ninactive_file 200"}, 900),
        ("0::/job/step", {"job/memory.max": 500, "job/memory.current": 450} | V2, 50),
        ("0::/job", {"job/memory.max": "max", "job/memory.current": 1} | V2, 600),
        ("5:cpu,cpuacct:/docker/1f\n4:memory:/docker/1f\n0::/", V1, 600),
        ("4:memory:/", V1 | {"memory/memory.stat": "active_file 1\ntotal_active_file 50"}, 650),
        ("3:cpu:/", V1, math.inf),
    ],
)
def test_the_memory_left_in_a_container(tmp_path, groups, files, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert devices.container_memory(tmp_path) == expected


def test_a_system_without_cgroups_has_no_such_limit(tmp_path):
    assert devices.container_memory(tmp_path) == math.inf


def test_a_fit_past_the_containers_limit_is_refused(monkeypatch):
    monkeypatch.setattr(devices, "container_memory", lambda: 1000)
    with pytest.raises(MemoryError, match="GiB"):
        trained.fit(*trained.blobs()[:2])
