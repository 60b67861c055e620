"""Obtains the private Kubernetes's programs once, keeps them beside the assets, and prints their folder."""

import hashlib
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

from interpreter import settings
from interpreter.sandbox import host_tools
from tests.support.runsc import say

FROM_CONDA = [
    *(f"kubernetes-{part}=1.34.3" for part in ("server", "node", "client")),
    "etcd=3.4.16",
    "kubernetes-helm=4.2.0",
]
# Debian 12's containerd is too old for gVisor's shim. These run on either.
FROM_DEBIAN_13 = ["containerd", "containernetworking-plugins", "busybox-static", "promtool"]
# These need the host's own C library. They are only unpacked, as nftables comes with a service.
FROM_THE_HOSTS_DEBIAN = ["runc", "nftables"]
HOST_PACKAGES = ["curl", "iproute2", "libedit2", "libnftables1", "libseccomp2", "openssl", "procps"]
CLIENTS = ["conda/bin/helm", "conda/bin/kubectl", "debian/usr/bin/promtool"]


def install_missing(packages):
    query = ["dpkg-query", "--show", "--showformat=${db:Status-Status}\n", *packages]
    states = subprocess.run(query, capture_output=True, text=True, check=False).stdout.split()
    if states != ["installed"] * len(packages):
        apt = ["env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq", "--option=DPkg::Lock::Timeout=300"]
        host_tools.run("list packages", [*apt, "update"])
        host_tools.run("install packages", [*apt, "install", "-y", "--no-install-recommends", *packages])


def _from_conda(folder):
    assert shutil.which("micromamba"), "The private Kubernetes needs micromamba, to obtain its programs"
    options = ["--quiet", "--yes", "--channel=conda-forge", f"--prefix={folder / 'conda'}"]
    host_tools.run("obtain Kubernetes", ["micromamba", "create", *options, *FROM_CONDA])
    (folder / "clients").mkdir()
    for path in CLIENTS:
        (folder / "clients" / path.rpartition("/")[2]).symlink_to(f"../{path}")


def _from_debian(folder):
    download = ["apt-get", "download", "-qq", "--option=APT::Sandbox::User=root", *FROM_THE_HOSTS_DEBIAN]
    host_tools.run("obtain runc and nft", download, cwd=folder)
    for package in list(folder.glob("*.deb")):
        host_tools.run(f"unpack {package.name}", ["dpkg", "--extract", package, folder / "host"])
        package.unlink()
    host_tools.bootstrap_debian("obtain containerd", "extract", FROM_DEBIAN_13, folder / "debian", say)
    # Nothing else of Debian 13's may come before the host's programs on PATH.
    for program in [*(folder / "debian/usr/bin").iterdir()]:
        if not program.name.startswith(("busybox", "containerd", "ctr", "promtool")):
            program.unlink()


def obtain():
    wanted = repr([FROM_CONDA, FROM_DEBIAN_13, FROM_THE_HOSTS_DEBIAN, CLIENTS]).encode()
    folder = settings.load().assets / "test-tools/kubernetes" / hashlib.sha256(wanted).hexdigest()[:12]
    with host_tools.locked_scratch(folder.parent, say) as scratch:
        install_missing(HOST_PACKAGES)
        if not folder.exists():
            say("Obtaining Kubernetes")
            (scratch / "new").mkdir()
            with ThreadPoolExecutor() as threads:
                list(threads.map(lambda step: step(scratch / "new"), [_from_conda, _from_debian]))
            (scratch / "new").rename(folder)
    return folder


if __name__ == "__main__":
    print(obtain())
