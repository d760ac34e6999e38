"""An SFTP server on loopback, for one user and one folder."""

import os
import socketserver
from contextlib import contextmanager
from threading import Thread

import paramiko

USER, PASSWORD = "me", "swordfish-9"


class _Login(paramiko.ServerInterface):
    def check_auth_password(self, username, password):
        known = (username, password) == (USER, PASSWORD)
        return paramiko.AUTH_SUCCESSFUL if known else paramiko.AUTH_FAILED

    def check_channel_request(self, kind, chanid):
        return paramiko.OPEN_SUCCEEDED


def _answering(operation):
    def answer(self, path, *arguments):
        try:
            result = operation(self, self.root / path.lstrip("/"), *arguments)
        except OSError as error:
            return paramiko.SFTPServer.convert_errno(error.errno)
        return paramiko.SFTP_OK if result is None else result

    return answer


class _Files(paramiko.SFTPServerInterface):
    def __init__(self, server, root):
        self.root = root

    @_answering
    def list_folder(self, path):
        return [paramiko.SFTPAttributes.from_stat(p.stat(), p.name) for p in path.iterdir()]

    @_answering
    def open(self, path, flags, attributes):
        handle = paramiko.SFTPHandle(flags)
        handle.readfile = handle.writefile = path.open("wb" if flags & os.O_TRUNC else "rb")
        return handle

    @_answering
    def posix_rename(self, path, new):
        path.replace(self.root / new.lstrip("/"))

    stat = _answering(lambda self, path: paramiko.SFTPAttributes.from_stat(path.stat()))
    mkdir = _answering(lambda self, path, attributes: path.mkdir())
    rmdir = _answering(lambda self, path: path.rmdir())
    remove = _answering(lambda self, path: path.unlink())


@contextmanager
def serving(root, known_hosts):
    """Yields the URL of `root`, and puts the server's key into the file `known_hosts`."""
    key, transports = paramiko.ECDSAKey.generate(), []

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            transports.append(transport := paramiko.Transport(self.request))
            transport.add_server_key(key)
            transport.set_subsystem_handler("sftp", paramiko.SFTPServer, _Files, root)
            transport.start_server(server=_Login())
            transport.join()

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        host = f"[127.0.0.1]:{server.server_address[1]}"
        known_hosts.parent.mkdir(exist_ok=True)
        known_hosts.write_text(f"{host} {key.get_name()} {key.get_base64()}\n")
        try:
            yield f"sftp://{USER}:{PASSWORD}@127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()
            for transport in transports:
                transport.close()
