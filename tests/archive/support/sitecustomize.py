"""Every Python process under test refuses, and notes, any attempt to reach beyond loopback."""

import os
import sys
from pathlib import Path


def refuse_outside(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in (None, "localhost", "127.0.0.1", "::1", "::ffff:127.0.0.1"):
        with Path(os.environ["REFUSED_LOG"]).open("a") as log:
            log.write(f"{sys.argv[0]}: {event} {host}\n")
        raise OSError(f"tests may not reach {host}")


if "REFUSED_LOG" in os.environ:
    sys.addaudithook(refuse_outside)
