"""Several hosts running one command. With one host, all of this does the plain thing."""

import argparse
import contextlib
import ipaddress
import itertools
import json
import socket
import sys
from collections.abc import Iterator
from typing import Any

import jax

from hst_jax.allocator import start_devices
from hst_jax.console import console, say
from hst_jax.errors import UserError

# The leader may take hours over a large data set. A dead host is noticed by its heartbeat.
_WAIT_MS = 24 * 3600 * 1000
_exchanges = itertools.count()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("several hosts")
    group.add_argument(
        "--distributed",
        action="store_true",
        help="join the other hosts; a TPU pod or a Slurm job needs no other flag",
    )
    group.add_argument("--coordinator", metavar="HOST:PORT", help="where host 0 listens")
    group.add_argument("--hosts", type=int, metavar="N", help="the number of hosts")
    group.add_argument("--host-index", type=int, metavar="I", help="this host, from 0")
    group.add_argument(
        "--host-timeout",
        type=int,
        default=100,
        metavar="SECONDS",
        help="end with an error when a host is silent for so long (default 100)",
    )


def start(args: argparse.Namespace) -> None:
    """Join the other hosts if the flags ask for it. Must come before any other use of JAX."""
    given = [value is not None for value in (args.coordinator, args.hosts, args.host_index)]
    if not (args.distributed or any(given)):
        return
    if any(given) and not (all(given) and 0 <= args.host_index < args.hosts):
        raise UserError(
            "Give all of --coordinator, --hosts and --host-index (below --hosts), or none."
        )
    bind_address = _bind_address(args.coordinator) if args.host_index == 0 else None
    # It would swallow SIGTERM, which the loop handles itself.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(
            args.coordinator,
            args.hosts,
            args.host_index,
            cluster_detection_method="deactivate" if args.coordinator else None,
            coordinator_bind_address=bind_address,
            heartbeat_timeout_seconds=args.host_timeout,
            shutdown_timeout_seconds=args.host_timeout,
        )
    except ValueError as error:
        raise UserError(
            f"--distributed found no TPU pod or Slurm job ({error})\n"
            "Name the hosts with --coordinator, --hosts and --host-index."
        ) from error
    start_devices()
    console.quiet = not is_leader()


def _bind_address(coordinator: str) -> str | None:
    """Where host 0 listens. None leaves it to JAX, which takes every interface."""
    host = coordinator.rpartition(":")[0].strip("[]")
    try:
        found = {str(entry[4][0]) for entry in socket.getaddrinfo(host, None)}
    except (socket.gaierror, UnicodeError) as error:
        raise UserError(
            f"--coordinator={coordinator} names no known host ({error}). "
            "Give host 0's name or IP address, and a port, as HOST:PORT."
        ) from error
    # Debian resolves its own name to 127.0.1.1, while the other hosts get its real address.
    if host in {"localhost", *found} or not all(ipaddress.ip_address(a).is_loopback for a in found):
        return coordinator
    say(
        f"{host} is a loopback address on this machine, so host 0 listens on every interface. "
        "To listen on one, give its IP address as --coordinator."
    )
    return None


def is_leader() -> bool:
    return jax.process_index() == 0


def gather(value: Any) -> list[Any]:
    """Every host's JSON value, in host order. All hosts must call this together."""
    if jax.process_count() == 1:
        return [value]
    import orbax.checkpoint as ocp  # JAX has no public name for its client

    client = ocp.multihost.get_jax_distributed_client()
    # Through the coordinator: device collectives time out long before a slow host arrives.
    prefix = f"hst_jax/{next(_exchanges)}"
    client.key_value_set(f"{prefix}/{jax.process_index()}", json.dumps(value))
    return [
        json.loads(client.blocking_key_value_get(f"{prefix}/{host}", _WAIT_MS))
        for host in range(jax.process_count())
    ]


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Leave the block when all hosts have run it. One host's UserError or OSError ends all."""
    try:
        yield
    except (UserError, OSError):
        gather(str(sys.exception()))
        raise
    _raise_first(gather(None))


@contextlib.contextmanager
def leader_first() -> Iterator[None]:
    """The other hosts run the block after the leader, and so find its caches filled."""
    if is_leader():
        with together():
            yield
        _raise_first(gather(None))
    else:
        _raise_first(gather(None))
        with together():
            yield


def _raise_first(errors: list[str | None]) -> None:
    for host, error in enumerate(errors):
        if error is not None:
            raise UserError(f"On host {host}: {error}")
