"""A real Kubernetes of one node: API server, scheduler, controllers, kubelet and containerd."""

import contextlib
import hashlib
import io
import json
import tarfile
from pathlib import Path

import yaml
from conftest import REPOSITORY, TOOLS, eventually
from node import ADDRESS, Node

IMAGE = "localhost/busybox:1"
NAME = "node-a"
# The kubelet would set these for the whole machine.
SYSCTLS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1000000,
    "kernel/keys/root_maxbytes": 25000000,
}
CONTAINERD = """
version = 2
root = "/var/lib/containerd"
[plugins."io.containerd.internal.v1.opt"]
path = "/var/lib/opt"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/busybox:1"
enable_cdi = true
disable_apparmor = true
restrict_oom_score_adj = true
[plugins."io.containerd.grpc.v1.cri".containerd]
snapshotter = "native"
[plugins."io.containerd.grpc.v1.cri".cni]
conf_dir = "/run/cni"
"""
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
    "enableServer": False,
    "cgroupDriver": "cgroupfs",
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "failSwapOn": False,
    "oomScoreAdj": 0,
    "makeIPTablesUtilChains": False,
    "localStorageCapacityIsolation": False,
    "imageGCHighThresholdPercent": 100,
    "evictionHard": {"memory.available": "10Mi"},
    "resolvConf": "",
    "volumePluginDir": "/var/lib/volume-plugins",
    "syncFrequency": "2s",
}


def manifest(name):
    return list(yaml.safe_load_all((REPOSITORY / "deploy" / name).read_text()))


def archive(files):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as tar:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), 0o755
            tar.addfile(entry, io.BytesIO(content))
    return packed.getvalue()


def busybox_image():
    layer = archive({"busybox": (TOOLS / "debian/usr/bin/busybox").read_bytes()})
    layers = {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]}
    config = {"architecture": "amd64", "os": "linux", "config": {"Entrypoint": ["/busybox", "sleep", "3600"]}}
    index = [{"Config": "config", "RepoTags": [IMAGE], "Layers": ["layer"]}]
    described = {"manifest.json": index, "config": {**config, "rootfs": layers}}
    return archive({"layer": layer, **{name: json.dumps(it).encode() for name, it in described.items()}})


class Cluster(Node):
    """The daemon and the driver run beside the kubelet, with the DaemonSet's arguments and its service account."""

    def __init__(self, folder, chips):
        super().__init__(folder, chips)
        self.earlier_cgroups = set(Path("/sys/fs/cgroup").glob("**/k8s.io"))
        self.variables["PATH"] += f":{TOOLS}/kubernetes/bin:{TOOLS}/debian/usr/bin"
        self.variables["KUBECONFIG"] = self._kubeconfig("admin", "admin-token")

    def _kubeconfig(self, user, token):
        cluster = {"server": "https://127.0.0.1:6443", "certificate-authority": f"{self.folder}/certs/apiserver.crt"}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "it",
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": user}}],
            "clusters": [{"name": "it", "cluster": cluster}],
            "users": [{"name": user, "user": {"token": token}}],
        }
        (self.folder / f"{user}.json").write_text(json.dumps(config))
        return str(self.folder / f"{user}.json")

    def boot(self):
        self._start_control_plane()
        self._start_runtime()
        self.start_kubelet()
        eventually(lambda: self.get("nodes"))
        self.apply(*manifest("dra.yaml"), *manifest("daemonset.yaml"), *manifest("example-pods.yaml")[:-1])
        bound = ["--bound-object-kind=Node", f"--bound-object-name={NAME}"]
        token = self.run("kubectl", "create", "token", "tpud-dra", "--namespace=kube-system", *bound)
        self.driver_config = self._kubeconfig("driver", token.strip())
        pod = manifest("daemonset.yaml")[0]["spec"]["template"]["spec"]

        def arguments_of(container):
            words = container["args"]
            return [word.replace("/credentials", "/run/credentials") for word in words if "sysroot" not in word]

        self.daemon_arguments = arguments_of(pod["containers"][0])
        self.run("tpud", *arguments_of(pod["initContainers"][0]))
        self.start_daemon()
        self.start_driver()

    def _start_control_plane(self):
        self.run("openssl", "genrsa", "-out", "accounts.key", "2048")
        (self.folder / "tokens.csv").write_text("admin-token,admin,1,system:masters\n")
        self.start("etcd", "etcd", "--data-dir=/run/etcd", "--log-level=error")
        flags = f"""--etcd-servers=http://127.0.0.1:2379 --bind-address=127.0.0.1 --advertise-address={ADDRESS}
            --endpoint-reconciler-type=none --cert-dir=certs --token-auth-file=tokens.csv --authorization-mode=RBAC
            --service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key
            --service-account-issuer=https://127.0.0.1:6443 --service-cluster-ip-range=10.96.0.0/24
            --allow-privileged --disable-admission-plugins=ServiceAccount,TaintNodesByCondition"""
        self.start("apiserver", "kube-apiserver", *flags.split())
        eventually(lambda: self.attempt("kubectl", "get", "--raw=/readyz").returncode == 0)
        alone = [f"--kubeconfig={self.variables['KUBECONFIG']}", "--leader-elect=false", "--secure-port=0"]
        self.start("scheduler", "kube-scheduler", *alone)
        controllers = "--controllers=resourceclaim-controller,garbage-collector-controller"
        self.start("controllers", "kube-controller-manager", *alone, controllers)

    def _start_runtime(self):
        for key, value in SYSCTLS.items():
            copy = f"/run/{key.rpartition('/')[2]}"
            self.run("sh", "-ec", f"echo {value} > {copy}; mount --bind {copy} /proc/sys/{key}")
        # Only so that the node counts as ready. Pods use its network.
        network = json.dumps({"cniVersion": "0.4.0", "name": "lo", "plugins": [{"type": "loopback"}]})
        self.run("sh", "-ec", "mkdir /run/cni /run/cdi; cat > /run/cni/lo.conflist", input=network)
        (self.folder / "containerd.toml").write_text(CONTAINERD)
        (self.folder / "kubelet.json").write_text(json.dumps(KUBELET))
        (self.folder / "image.tar").write_bytes(busybox_image())
        self.start("containerd", "containerd", "--config=containerd.toml")
        self.run("ctr", "--namespace=k8s.io", "images", "import", "--snapshotter=native", "image.tar")

    def start_kubelet(self):
        flags = [f"--kubeconfig={self.variables['KUBECONFIG']}", f"--hostname-override={NAME}", f"--node-ip={ADDRESS}"]
        self.start("kubelet", "kubelet", "--config=kubelet.json", *flags)

    def start_daemon(self):
        self.serve(*self.daemon_arguments[1:])

    def start_driver(self):
        identity = "/run/credentials/users/tpud-dra"
        self.start("driver", "tpud-dra", NODE_NAME=NAME, TPUD_IDENTITY=identity, KUBECONFIG=self.driver_config)

    def as_admin(self, *arguments):
        return self.run("tpud", "--identity=/run/credentials/users/tpud-dra", *arguments)

    def apply(self, *objects):
        self.run(
            "kubectl", "apply", "--filename=-", input=json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        )

    def get(self, kind):
        return {
            it["metadata"]["name"]: it for it in json.loads(self.run("kubectl", "get", kind, "--output=json"))["items"]
        }

    def close(self):
        super().close()
        for cgroup in set(Path("/sys/fs/cgroup").glob("**/k8s.io")) - self.earlier_cgroups:
            for folder in [*(it for it in cgroup.iterdir() if it.is_dir()), cgroup]:
                # It is only untidy if one is left.
                with contextlib.suppress(OSError):
                    folder.rmdir()
