"""Inputs on web and SFTP servers that the tests start on loopback."""

import http.server
import io
import os
import shutil
import socket
import subprocess
import tarfile
import threading
import zipfile

import pytest
from archive_toy import Toy, command, make_files, numbered, outputs, rows, wait_for

from jaxvessel.archive import read_results, run_archive, storage
from jaxvessel.cli.archive_options import finish
from jaxvessel.errors import UsageError, hide_secrets


@pytest.fixture
def web():
    """A server with `files` by path, which counts the bytes `sent` and wants a signature."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path, _, query = self.path.partition("?")
            data = server.files.get(path) if "SECRET" in query else None
            start, _, end = self.headers.get("Range", "bytes=0-")[6:].partition("-")
            part = (data or b"")[int(start) : int(end) + 1 if end else None]
            flaky = "flaky" in path and self.command == "GET"
            self.send_response(404 if data is None else 503 if flaky else 206 if end else 200)
            self.send_header("Content-Length", str(len(part)))
            self.send_header("ETag", str(hash(data)))
            self.end_headers()
            if self.command == "GET":
                server.sent += len(part)
                self.wfile.write(part)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.sent = {}, 0
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_no_signature_is_stored_or_shown(web, tmp_path, out, capsys, caplog):
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr("z.jpg", b"zipped")
    web.files = {"/b.zip": packed.getvalue(), "/a.jpg": b"a", "/flaky.jpg": b"f", "/m.png": b"m"}

    def run(signature):
        url = {
            p: f"{web.url}/{p}?sig={signature}" for p in ("a.jpg", "m.png", "no.jpg", "flaky.jpg")
        }
        lines = [f"{url['a.jpg']},{url['m.png']},{url['a.jpg']}", url["no.jpg"], url["flaky.jpg"]]
        web.files["/list.csv"] = "\n".join(["path,fov,link", *lines]).encode()
        given = [f"{web.url}/{name}?sig={signature}" for name in ("b.zip", "list.csv")]
        finish(summary := run_archive(Toy(), given, out))
        return summary.done, summary.skipped, summary.failed

    assert (run("SECRET/1"), run("SECRET/2")) == ((2, 0, 2), (0, 2, 2))
    assert list(rows(out)) == ["a.jpg", "flaky.jpg", "no.jpg", "z.jpg"]
    assert (rows(out)["a.jpg"]["fov_text"], "503" in rows(out)["flaky.jpg"]["reason"]) == (
        "m",
        True,
    )
    with pytest.raises(UsageError) as refusal:
        run_archive(Toy(), f"{web.url}/absent.zip?sig=SECRET", out)
    stored = b"".join(path.read_bytes() for path in out.rglob("*") if path.is_file())
    read = [(result[:6], result.input.location) for result in read_results(out)]
    assert "SECRET" not in f"{stored}{read}{capsys.readouterr()}{caplog.text}{refusal.value}"


@pytest.mark.parametrize(
    "text, hidden",
    [
        ("sftp://ann:p@ss@host/a.jpg", "sftp://ann@host/a.jpg"),
        ("https://TOKEN@host/a.jpg#TOKEN", "https://host/a.jpg"),
        ("503, url='http://host/a b.jpg?x=1&sig=2'", "503, url='http://host/a b.jpg'"),
        ("az://box/a.jpg?sv=1&sig=2: denied", "az://box/a.jpg: denied"),
        ("s3://eyes/why?.jpg", "s3://eyes/why?.jpg"),
        ("/photos/a?b=c.jpg", "/photos/a?b=c.jpg"),
    ],
)
def test_what_counts_as_a_secret(text, hidden):
    assert hide_secrets(text) == hidden


def test_control_codes_in_names_do_not_reach_the_terminal(tmp_path, out, capsys):
    finish(run_archive(Toy(), make_files(tmp_path / "in", {"\x1b[2J\n.jpg": b"bad"}), out))
    assert capsys.readouterr().err == "failed: \\x1b[2J\\n.jpg: not an image\n"


def test_a_remote_tar_is_listed_once_and_from_its_headers(web, tmp_path, out):
    folder = make_files(tmp_path / "in", {name: os.urandom(200_000) for name in numbered(10)})
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        archive.add(folder, "")
    web.files["/a.tar"] = packed.getvalue()
    assert run_archive(Toy(), f"{web.url}/a.tar?SECRET1", out).done == 10
    assert 1 < web.sent / 2e6 < 1.1
    web.sent = 0
    assert (run_archive(Toy(), f"{web.url}/a.tar?SECRET2", out).skipped, web.sent) == (10, 0)


def test_a_conflict_between_shards_that_create_one_object_is_waited_out(tmp_path, monkeypatch):
    folder = storage.Folder(f"memory://{tmp_path.name}")
    fs = storage.filesystem(folder.location)[0]
    pipe_file = fs.pipe_file

    def conflict(path, data, mode):
        monkeypatch.undo()
        pipe_file(path, b"the other shard's")
        raise OSError("ConditionalRequestConflict")

    monkeypatch.setattr(fs, "pipe_file", conflict)
    folder.create("run.json", b"ours")
    assert storage.read_file(folder.path("run.json")) == b"the other shard's"


def test_sftp_for_input_and_output(tmp_path, out, closed_env, launch, run, needs_root):
    needs_root("sshd", "ssh-keygen")
    (keys := tmp_path / ".ssh").mkdir()
    closed_env["HOME"] = str(tmp_path)
    for name in ("host", "id_ed25519"):
        subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", keys / name], check=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (keys / "config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {keys}/host\nStrictModes no\nPidFile none\n"
        f"AuthorizedKeysFile {keys}/id_ed25519.pub\nSubsystem sftp internal-sftp\n"
    )
    os.makedirs("/run/sshd", exist_ok=True)  # noqa: PTH103
    launch([shutil.which("sshd"), "-D", "-f", keys / "config"])

    def is_listening():
        with socket.socket() as client:
            return not client.connect_ex(("127.0.0.1", port))

    wait_for(is_listening)
    folder = make_files(tmp_path / "in", numbered(6) | {"deep/é [1].jpg": b"x", "bad.jpg": b"bad"})
    shutil.make_archive(folder / "batch", "zip", folder / "deep")
    remote = f"sftp://root:SECRET@127.0.0.1:{port}"
    over_sftp = command(f"{remote}{folder}", "-o", f"{remote}{out}")
    assert "is not in ~/.ssh/known_hosts" in run(over_sftp, 1)

    def trust(name):
        key = (keys / f"{name}.pub").read_text()
        (keys / "known_hosts").write_text(f"@cert-authority *.a {key}[127.0.0.1]:{port} {key}")

    trust("id_ed25519")
    assert "does not match" in run(over_sftp, 1)
    trust("host")
    printed = run(over_sftp, 1)
    (out / "masks/000.jpg.png").write_bytes(b"")
    printed += run(over_sftp, 1)
    assert "8 done" in printed and "1 done" in printed
    run_archive(Toy(), folder, tmp_path / "local")
    assert outputs(out) == outputs(tmp_path / "local")
    assert "SECRET" not in f"{printed}{[p.read_bytes() for p in out.rglob('*') if p.is_file()]}"
