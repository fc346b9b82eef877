"""Two hosts on one machine: network namespaces joined by veth, each with a name and a folder of its own."""

import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

INTERFACE, SLOTS, TIMEOUT = "link0", 2, 300
_ENTER = 'hostname "$1" && mount --bind "$2" /etc/hosts && mount --bind "$3" "$4" && shift 4 && exec "$@"'


def _ip(*words):
    subprocess.run(["ip", *words], check=True)


@contextmanager
def two_hosts():
    """Gives the names of the namespaces."""
    names = [f"dsdecouple-{os.getpid()}-{number}" for number in range(2)]
    with ExitStack() as stack:
        for name in names:
            _ip("netns", "add", name)
            stack.callback(_ip, "netns", "delete", name)
        _ip("-n", names[0], "link", "add", INTERFACE, "type", "veth", "peer", INTERFACE, "netns", names[1])
        for number, name in enumerate(names):
            _ip("-n", name, "address", "add", f"10.77.0.{number + 1}/24", "dev", INTERFACE)
            for interface in ("lo", INTERFACE):
                _ip("-n", name, "link", "set", interface, "up")
        yield names


def launch(namespaces, root, *program, are_disks_shared=True, flag="1"):
    """Run a program under DeepSpeed's launcher on both hosts. Returns whether both succeed, and their output.

    Each sees its disk, `root/disk0` or `root/disk1`, as `root/run`. If one fails, the other is stopped.
    """
    (root / "hostfile").write_text("".join(f"host{number} slots={SLOTS}\n" for number in range(2)))
    environment = {key: value for key, value in os.environ.items() if key != "GLOO_SOCKET_IFNAME"}
    environment |= {"DSDECOUPLE": flag, "OMP_NUM_THREADS": "1", "DS_ACCELERATOR": "cpu"}
    launcher = [str(Path(sys.executable).with_name("deepspeed")), "--hostfile", root / "hostfile", "--no_ssh"]
    processes, logs = [], [root / f"host{number}.log" for number in range(2)]
    for number, namespace in enumerate(namespaces):
        disk, names = root / f"disk{0 if are_disks_shared else number}", root / f"names{number}"
        for folder in (disk, root / "run"):
            folder.mkdir(exist_ok=True)
        # As Debian sets a machine up: its own name leads to the loopback.
        names.write_text(
            f"127.0.0.1 localhost\n127.0.1.1 host{number}\n10.77.0.{2 - number} host{1 - number}\n"
        )
        enter = ["ip", "netns", "exec", namespace, "unshare", "--uts", "--mount", "sh", "-c", _ENTER, "sh"]
        command = [*enter, f"host{number}", names, disk, root / "run", *launcher]
        command += ["--node_rank", str(number), "--master_addr", "host0", *program]
        with logs[number].open("w") as log:
            options = {"stdout": log, "stderr": log, "env": environment, "start_new_session": True}
            processes.append(subprocess.Popen(list(map(str, command)), **options))
    deadline = time.monotonic() + TIMEOUT
    try:
        while None in (codes := [process.poll() for process in processes]) and time.monotonic() < deadline:
            deadline = min(deadline, time.monotonic() + 5) if any(codes) else deadline
            time.sleep(0.2)
    finally:
        for process in processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    return codes == [0, 0], "\n".join(log.read_text()[-6000:] for log in logs)
