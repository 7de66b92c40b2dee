"""Block and record every connection to another host, and make start-up cheaper.

`CliProcess` puts this directory on `PYTHONPATH`, so Python imports the module in every process that a test starts.
"""

import gc
import os
import sys
from pathlib import Path

_LOCAL_HOSTS = (None, "", "localhost", "127.0.0.1", "::1", "0.0.0.0", "::", os.uname().nodename)


def _block_remote_hosts(event, arguments):
    """Raise `OSError` for a socket audit event that names a remote host, and log it to `BLOCKED_HOSTS_FILE`."""
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    if host not in _LOCAL_HOSTS:
        with Path(os.environ["BLOCKED_HOSTS_FILE"]).open("a") as log_file:
            print(host, *sys.argv[:1], file=log_file)
        raise OSError(f"Tests may not connect to the remote host {host}.")


sys.addaudithook(_block_remote_hosts)
gc.set_threshold(200_000)  # Ray's workers otherwise spend a fifth of their import time on garbage collection
