"""Two hosts as two threads."""

import concurrent.futures
import threading

import pytest

from gzero_jax.errors import UserError
from gzero_jax.io.files import read_json
from gzero_jax.io.hosts import Hosts
from gzero_jax.io.shared_path import SharedPath


class Store(dict):
    changed = threading.Condition()

    def put(self, key, value):
        with self.changed:
            self[key] = value
            self.changed.notify_all()

    def wait_for(self, key):
        with self.changed:
            assert self.changed.wait_for(lambda: key in self, timeout=30), "the hosts are out of step"
            return self[key]

    discard = dict.pop


def on_two_hosts(program, folder):
    store = Store()

    def run(index):
        hosts = Hosts()
        hosts.join(index, 2, store)
        return program(SharedPath(folder, hosts))

    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        return list(threads.map(run, range(2)))


def test_only_the_main_host_writes_and_every_host_reads_each_version(tmp_path):
    def program(folder):
        seen = []
        for version in range(30):
            (folder / "record.json").write_json({"version": version, "by": folder.hosts.index})
            seen.append((folder / "record.json").read_object())
        return seen

    assert on_two_hosts(program, tmp_path) == 2 * [[{"version": version, "by": 0} for version in range(30)]]


def test_a_host_that_survives_a_failed_read_stays_in_step(tmp_path):
    def program(folder):
        if folder.hosts.is_main:
            folder.read(str)
        else:
            with pytest.raises(UserError):
                (folder / "absent.json").read(read_json)
        return folder.hosts.all_gather(folder.hosts.index)

    assert on_two_hosts(program, tmp_path) == [[0, 1], [0, 1]]
