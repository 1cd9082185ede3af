"""Runs a real one-node Kubernetes, with running pods, in namespaces of its own that have no route out.

It needs root, containerd, runc, the CNI plugins in /usr/lib/cni, etcd, and Kubernetes 1.34's programs. It changes no
setting of the machine, and leaves nothing behind. Two parts of a cluster are stood in for: see `Node.forward` and
`Node.enforcing_policy`.
"""

import asyncio
import contextlib
import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from deploy.checks.report import check, daemon, run
from envserver.workers.runtimes.network import Relays
from tests.support.docker_image import base_image
from tests.support.server import wait_for

ADDRESS, API_SERVICE = "10.77.0.1", "10.96.0.1"

_FOLDER = "CHECKED_NODE_FOLDER"  # set inside the namespaces
_CGROUPS = Path("/sys/fs/cgroup")
# The kubelet wants these values, and no namespace contains them. It is shown plain files that hold them.
_SYSCTLS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1000000,
    "kernel/keys/root_maxbytes": 25000000,
}
_CONTAINERD = """
version = 2
root = "{folder}/containerd"
[plugins."io.containerd.internal.v1.opt"]
path = "{folder}/opt"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause}"
restrict_oom_score_adj = true
disable_apparmor = true
cni = {{ bin_dir = "/usr/lib/cni", conf_dir = "{folder}/cni" }}
"""
_NETWORK = {"type": "ptp", "ipam": {"type": "host-local", "subnet": "10.88.0.0/22", "routes": [{"dst": "0.0.0.0/0"}]}}


def enter(images: Callable[[], list[str]]) -> Path:
    """Run this program again inside new namespaces, with these Docker images. Return only there, with a folder."""
    if _FOLDER in os.environ and os.getpid() == 1:
        return Path(os.environ[_FOLDER])
    before = [Path("/proc/sys", name).read_text() for name in _SYSCTLS]
    with tempfile.TemporaryDirectory(prefix="node-") as folder, _cgroup(Path(folder).name):
        pause = base_image('ENTRYPOINT ["/bin/sleep", "infinity"]')
        Path(folder, "images.json").write_text(json.dumps(tags := [pause, *images()]))
        run("docker", "save", "--output", f"{folder}/images.tar", *tags)
        namespaces = "--net --mount --pid --uts --ipc --fork --kill-child --mount-proc --propagation private"
        variables = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        variables |= {_FOLDER: folder, "KUBECONFIG": f"{folder}/admin.kubeconfig"}
        status = subprocess.run(["unshare", *namespaces.split(), sys.executable, *sys.orig_argv[1:]], env=variables)
    check(
        before == [Path("/proc/sys", name).read_text() for name in _SYSCTLS], "the machine's settings are as they were"
    )
    sys.exit(status.returncode)


class Node:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.images: list[str] = json.loads((folder / "images.json").read_text())[1:]
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def kubectl(self, *words: str | Path) -> str:
        return run("kubectl", f"--cache-dir={self.folder}/cache", *words)

    def kubeconfig(self, name: str, user: dict[str, str]) -> Path:
        cluster = {"server": f"https://{ADDRESS}", "certificate-authority": f"{self.folder}/cert.pem"}
        config = {
            "current-context": "node",
            "contexts": [{"name": "node", "context": {"cluster": "node", "user": name}}],
            "clusters": [{"name": "node", "cluster": cluster}],
            "users": [{"name": name, "user": user}],
        }
        (path := self.folder / f"{name}.kubeconfig").write_text(json.dumps(config))
        return path

    def forward(self, address: str, port: int, target: Callable[[], tuple[str, int]]) -> None:
        """Stand in for kube-proxy: pass connections to a Service's address on to wherever `target` says."""
        run("ip", "address", "replace", f"{address}/32", "dev", "lo")
        serving = Relays().serve(socket.create_server((address, port)), lambda: asyncio.open_connection(*target()))
        asyncio.run_coroutine_threadsafe(serving, self._loop).result()

    @contextlib.contextmanager
    def watching(self, on_line: Callable[[str], object], *words: str) -> Iterator[None]:
        command = ["kubectl", f"--cache-dir={self.folder}/cache", "get", "--watch", *words]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watch:
            reader = threading.Thread(target=lambda: [on_line(line.strip()) for line in watch.stdout])
            reader.start()
            try:
                yield
            finally:
                watch.terminate()
                reader.join()

    @contextlib.contextmanager
    def enforcing_policy(self, namespace: str) -> Iterator[None]:
        """Stand in for a plugin that enforces the namespace's deny-all NetworkPolicy: cut the links of its pods."""
        policy = json.loads(self.kubectl("get", "networkpolicy", f"--namespace={namespace}", "-ojson"))["items"][0]
        selector = ",".join(f"{name}={value}" for name, value in policy["spec"]["podSelector"]["matchLabels"].items())

        def cut(address: str) -> None:
            if address:  # with no route back, nothing answers it
                subprocess.run(["ip", "route", "replace", "blackhole", f"{address}/32"])

        with self.watching(cut, "pods", f"-n{namespace}", f"-l{selector}", r'-ojsonpath={.status.podIP}{"\n"}'):
            yield


@contextlib.contextmanager
def one_node(folder: Path) -> Iterator[Node]:
    """Start the node. Call `enter` first."""
    assert os.getpid() == 1
    assert not run("ip", "route")
    _isolate(folder)
    node, cert, key = Node(folder), f"{folder}/cert.pem", f"{folder}/key.pem"
    subject = ["-subj", "/O=system:masters/CN=admin", "-addext", f"subjectAltName=IP:{ADDRESS},IP:{API_SERVICE}"]
    run("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", key, "-out", cert, *subject)
    admin = f"--kubeconfig={node.kubeconfig('admin', {'client-certificate': cert, 'client-key': key})}"
    server = f"""kube-apiserver --etcd-servers=http://127.0.0.1:2379 --secure-port=443 --advertise-address={ADDRESS}
        --authorization-mode=RBAC --service-cluster-ip-range=10.96.0.0/16 --client-ca-file={cert}
        --tls-cert-file={cert} --tls-private-key-file={key} --service-account-issuer=https://{ADDRESS}
        --service-account-key-file={key} --service-account-signing-key-file={key}
        --kubelet-client-certificate={cert} --kubelet-client-key={key} --kubelet-preferred-address-types=InternalIP"""
    alone = f"{admin} --leader-elect=false --secure-port=0"
    controllers = f"kube-controller-manager {alone} --root-ca-file={cert} --service-account-private-key-file={key}"
    kubelet = f"kubelet {admin} --config={_kubelet_settings(folder, cert)} --node-ip={ADDRESS}"

    def succeeds(*command: str) -> bool:
        return subprocess.run(["sh", "-c", 'sleep 1; exec "$@"', "sh", *command], capture_output=True).returncode == 0

    with contextlib.ExitStack() as stack:
        for command in (f"containerd --config={folder}/containerd.toml", "etcd --unsafe-no-fsync", server):
            stack.enter_context(daemon(command.split(), folder, is_killed=True))
        wait_for(lambda: succeeds("ctr", "version"))
        run("ctr", "--namespace=k8s.io", "images", "import", folder / "images.tar")
        wait_for(lambda: succeeds("kubectl", f"--cache-dir={folder}/cache", "get", "--raw=/readyz"))
        for command in (controllers, f"kube-scheduler {alone}", kubelet):
            stack.enter_context(daemon(command.split(), folder, is_killed=True))
        wait_for(lambda: succeeds("kubectl", f"--cache-dir={folder}/cache", "get", "node/node"))
        node.kubectl("wait", "node/node", "--for=condition=Ready", "--timeout=120s")
        print(run("kubelet", "--version"), "is ready", flush=True)
        yield node


def _isolate(folder: Path) -> None:
    run("hostname", "node")
    run("ip", "link", "set", "lo", "up")
    for address in (ADDRESS, API_SERVICE):
        run("ip", "address", "add", f"{address}/32", "dev", "lo")
    for fixed in ("/run", "/var/lib", "/var/log", "/usr/libexec"):  # this also hides Docker's socket
        run("mount", "-t", "tmpfs", "tmpfs", fixed)
    for part in ("vm", "kernel", "fs"):
        run("mount", "--bind", "-o", "ro", f"/proc/sys/{part}", f"/proc/sys/{part}")
    for name, value in _SYSCTLS.items():
        (plain := folder / secrets.token_hex(4)).write_text(f"{value}\n")
        run("mount", "--bind", plain, f"/proc/sys/{name}")
    run("mount", "--make-rshared", "/")
    pause = json.loads((folder / "images.json").read_text())[0]
    (folder / "containerd.toml").write_text(_CONTAINERD.format(folder=folder, pause=pause))
    (folder / "cni").mkdir()
    (folder / "cni/pods.conflist").write_text(
        json.dumps({"cniVersion": "0.4.0", "name": "pods", "plugins": [_NETWORK]})
    )


def _kubelet_settings(folder: Path, cert: str) -> Path:
    settings = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": {"x509": {"clientCAFile": cert}},
        "cgroupDriver": "cgroupfs",
        "cgroupRoot": f"/{folder.name}",
        "protectKernelDefaults": True,
        "failCgroupV1": False,
        "failSwapOn": False,
        "makeIPTablesUtilChains": False,
        "oomScoreAdj": 0,
        "resolvConf": "",
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {"memory.available": "100Mi"},
    }
    (path := folder / "kubelet.json").write_text(json.dumps(settings))
    return path


@contextlib.contextmanager
def _cgroup(name: str) -> Iterator[None]:
    """Make a cgroup for the pods in each hierarchy, and remove them all afterwards."""
    hierarchies = [path.parent for path in _CGROUPS.glob("*/cgroup.procs") if not path.parent.is_symlink()]
    groups = [root / name for root in ([_CGROUPS] if (_CGROUPS / "cgroup.procs").exists() else hierarchies)]
    try:
        for group in groups:
            group.mkdir()
            for inherited in ("cpuset.cpus", "cpuset.mems") if group.parent.name == "cpuset" else ():
                (group / inherited).write_text((group.parent / inherited).read_text())
        yield
    finally:
        for group in filter(Path.exists, groups):
            for path, _, _ in os.walk(group, topdown=False):
                Path(path).rmdir()
