"""What goes wrong only between hosts, rehearsed on loopback."""

import os
import shlex
import socket
import subprocess
import sys

import pytest

from hst_jax import hosts
from hst_jax.errors import UserError
from tests.environments import ROOT, unshared
from tests.serving import without_dns

JOIN = """
import argparse, jax
from hst_jax import hosts, sharding
parser = argparse.ArgumentParser()
hosts.add_arguments(parser)
hosts.start(parser.parse_args())
sharding.enable_compilation_cache()
jax.jit(lambda x: x + 1)(1)
print(hosts.gather(jax.process_index()))
"""
# The namespace has only a loopback interface, which starts down.
LOOPBACK_UP = """
import fcntl, socket, struct
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
"""


def host(index, coordinator):
    flags = [f"--coordinator={coordinator}", "--hosts=2", f"--host-index={index}"]
    return [sys.executable, "-c", JOIN, *flags]


@pytest.mark.parametrize(
    ("name", "address"),
    [("node0", "10.0.0.5"), ("localhost", "127.0.0.1"), ("127.0.0.1",) * 2, ("[::1]", "::1")],
)
def test_host_0_listens_on_no_more_than_it_must(monkeypatch, name, address):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: [(0, 0, 0, "", (address, 0))])
    assert hosts._bind_address(f"{name}:1234") == f"{name}:1234"


def test_an_unknown_coordinator_is_named(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", without_dns)
    with pytest.raises(UserError, match="nod0:1234 names no known host"):
        hosts._bind_address("nod0:1234")


@pytest.mark.full
def test_a_debian_host_0_is_reached_at_its_real_address(tmp_path):
    """In a private network, where 127.0.0.2 is what the other hosts know as node0."""
    (tmp_path / "hosts").write_text("127.0.0.1 localhost\n127.0.1.1 node0\n")
    script = f"""
    mount --bind {shlex.quote(str(tmp_path / "hosts"))} /etc/hosts
    hostname node0
    {shlex.join([sys.executable, "-c", LOOPBACK_UP])}
    {shlex.join(host(0, "node0:1234"))} &
    {shlex.join(host(1, "127.0.0.2:1234"))}
    wait $!
    """
    private = unshared("--map-root-user", "--net", "--mount", "--uts", "--pid", "--kill-child")
    command = [*private, "sh", "-ec", script]
    output = subprocess.check_output(command, cwd=ROOT, text=True, timeout=200)
    assert output.count("[0, 1]") == 2
    assert "listens on every interface" in output


@pytest.mark.full
def test_several_processes_use_no_compilation_cache_where_one_does(tmp_path):
    env = os.environ | {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    both = [subprocess.Popen(host(index, address), cwd=ROOT, env=env) for index in (0, 1)]
    assert [process.wait() for process in both] == [0, 0]
    assert not any(tmp_path.iterdir())
    subprocess.run([sys.executable, "-c", JOIN], cwd=ROOT, env=env, check=True)
    assert any(tmp_path.iterdir())
