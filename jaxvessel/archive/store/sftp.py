"""SFTP that logs in only to known hosts. fsspec's own would give a password to whoever answers."""

import os
from contextlib import suppress
from pathlib import Path

import fsspec
import paramiko
from fsspec.implementations.sftp import SFTPFileSystem
from paramiko.hostkeys import HostKeyEntry, InvalidHostKey

SCHEME = "knownsftp"  # of its own, so that the rest of the user's program keeps fsspec's driver
_KNOWN_HOSTS = ("/etc/ssh/ssh_known_hosts", "~/.ssh/known_hosts")


class _Refuse(paramiko.MissingHostKeyPolicy):
    def missing_host_key(self, client: object, hostname: str, key: object) -> None:
        raise paramiko.SSHException(
            f"{hostname} is not in ~/.ssh/known_hosts. Log in to it once with ssh, and check the "
            "fingerprint that it shows"
        )


class KnownHostSFTP(SFTPFileSystem):
    """fsspec's SFTP driver, which first checks the host's key against OpenSSH's files."""

    def _connect(self) -> None:
        self.client = paramiko.SSHClient()
        for name in _KNOWN_HOSTS:
            with suppress(OSError):
                _add_keys(Path(os.path.expanduser(name)), self.client.get_host_keys())
        self.client.set_missing_host_key_policy(_Refuse())
        try:
            self.client.connect(self.host, **self.ssh_kwargs)
        except BaseException:
            self.client.close()
            raise
        self.ftp = self.client.open_sftp()


def _add_keys(path: Path, keys: paramiko.HostKeys) -> None:
    """Add a file's plain host keys. paramiko's own reader fails at a line like @cert-authority."""
    for line in map(str.strip, path.read_text(errors="replace").splitlines()):
        with suppress(InvalidHostKey, paramiko.SSHException, ValueError):
            if not line.startswith(("#", "@")) and (entry := HostKeyEntry.from_line(line)):
                for hostname in entry.hostnames:
                    keys.add(hostname, entry.key.get_name(), entry.key)


fsspec.register_implementation(SCHEME, KnownHostSFTP, clobber=True)
