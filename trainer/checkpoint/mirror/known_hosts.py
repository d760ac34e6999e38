"""Checks an SFTP server's key as ssh does. By itself, fsspec would trust any server."""

from pathlib import Path

import paramiko


class KnownHostsOnly(paramiko.MissingHostKeyPolicy):  # type: ignore[misc]
    """Accepts only a key in `~/.ssh/known_hosts`, before any password is sent."""

    def missing_host_key(
        self, client: paramiko.SSHClient, hostname: str, key: paramiko.PKey
    ) -> None:
        known_hosts = Path.home() / ".ssh" / "known_hosts"
        if not (known_hosts.is_file() and paramiko.HostKeys(str(known_hosts)).check(hostname, key)):
            raise OSError(
                f"the {key.get_name()} key of {hostname} is not in ~/.ssh/known_hosts. "
                "Connect once with ssh, and check the key that it shows"
            )
