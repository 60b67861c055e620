"""The kubernetes backend's stream, specs and refusals. These need no cluster."""

import base64
import copy
import itertools
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from interpreter import settings
from interpreter.errors import SetupError
from interpreter.kernels.link import resumable
from interpreter.kernels.link.resumable import Packet, PacketDecoder, PacketKind, Stream
from interpreter.models import Limits
from interpreter.sandbox.confinement import HostCaps
from interpreter.sandbox.contract import SandboxError
from interpreter.sandbox.kubernetes import api, spec, status
from interpreter.sandbox.kubernetes.images import pin
from interpreter.sandbox.kubernetes.setup import require_isolation
from interpreter.sandbox.provision import provision

KEY = bytes(range(32))
DIGEST = "ab" * 32
counts = st.integers(0, 2**64 - 1)
packets = st.builds(Packet, st.sampled_from(PacketKind), counts, counts, counts, st.binary(max_size=40))


@given(lines=st.lists(packets | st.binary(max_size=80)), cuts=st.lists(st.integers(0, 600)))
def test_packets_are_found_among_damaged_lines_however_the_bytes_arrive(lines, cuts):
    wire = b"".join(line.encode() if isinstance(line, Packet) else line + b"\n" for line in lines)
    edges, decoder = [0, *sorted(cuts), None], PacketDecoder()
    found = [packet for start, end in itertools.pairwise(edges) for packet in decoder.feed(wire[start:end])]
    assert found == [line for line in lines if isinstance(line, Packet)]


@given(packet=packets, data=st.data())
def test_a_packet_with_bytes_missing_is_skipped(packet, data):
    line = packet.encode().rstrip(b"=\n")
    start = data.draw(st.integers(0, len(line) - 1))
    end = data.draw(st.integers(start + 1, len(line)))
    assert PacketDecoder().feed(line[:start] + packet.encode()[end:] + packet.encode()) == [packet]


def test_a_line_that_is_too_long_is_skipped():
    decoder, usual = PacketDecoder(), Packet(PacketKind.DATA, 1, 0, 0, bytes(resumable.MAX_PAYLOAD))
    wire = usual._replace(payload=usual.payload * 3).encode() + usual.encode()
    assert [p for at in range(0, len(wire), 4096) for p in decoder.feed(wire[at : at + 4096])] == [usual]


class End:
    def __init__(self, is_host):
        self.stream, self.sent, self.received = Stream(1, KEY, is_host=is_host), b"", b""
        self.poll = PacketKind.POLL if is_host else PacketKind.STATUS

    def pass_to(self, peer):
        for packet in PacketDecoder().feed(line := self.stream.output()):
            peer.received += peer.stream.receive(packet)
        return line


@given(st.lists(st.tuples(st.booleans(), st.sampled_from(["pass", "lose", "poll"]) | st.binary(min_size=1))))
def test_all_arrives_once_and_in_order_whichever_packets_are_lost(steps):
    host, pod = End(is_host=True), End(is_host=False)
    for is_host, step in steps:
        end, peer = (host, pod) if is_host else (pod, host)
        if step == "pass":
            end.pass_to(peer)
        elif step == "lose":
            end.stream.output()
        elif step == "poll":
            end.stream.send_control(end.poll)
        else:
            end.stream.send(step)
            end.sent += step
        assert end.sent.startswith(peer.received)
    for end in (host, pod):
        end.stream.send_control(end.poll)
    while host.pass_to(pod) + pod.pass_to(host):
        pass
    assert (host.received, pod.received) == (pod.sent, host.sent)


def test_a_sender_is_full_until_its_peer_acknowledges_and_the_pods_data_is_encrypted():
    host, pod = End(is_host=True), End(is_host=False)
    pod.stream.send(bytes(resumable.WINDOW))
    payloads = [base64.b64decode(line)[25:-4] for line in iter(lambda: pod.pass_to(host), b"")]
    assert host.received == bytes(resumable.WINDOW)
    assert len({payload[:16] for payload in payloads} - {bytes(16)}) == len(payloads) > 1
    assert pod.stream.is_full
    host.pass_to(pod)
    assert not pod.stream.is_full


@given(number=st.integers(0, 10**12), unit=st.sampled_from(["m", "", "k", "M", "Ki", "Gi"]), noise=st.text())
def test_quantities(number, unit, noise):
    factor = {"m": Decimal("0.001"), "": 1, "k": 10**3, "M": 10**6, "Ki": 2**10, "Gi": 2**30}[unit]
    assert spec.parse_quantity(f"{number}{unit}") == number * factor
    assert spec.parse_quantity(f"{number}{unit}?{noise}") is None


@pytest.fixture
def wanted():
    chosen = settings.load(runtime_class="gvisor", kubernetes_pull_secrets="a, b", memory_overcommit=4)
    program = spec.Program("team/kernel:1", "python3", b"code", "pod.main")
    return spec.pod_spec(chosen, program, Limits(memory_mb=1024, cpus=2), is_on_gvisor=True)


def test_a_pod_has_the_sessions_caps_and_nothing_of_the_clusters(wanted):
    [container] = wanted["containers"]
    caps = HostCaps.from_limits(Limits(memory_mb=1024, cpus=2))
    assert (spec.cap(wanted, "memory"), spec.cap(wanted, "cpu")) == (caps.memory_bytes, 2)
    assert container["resources"]["requests"]["memory"] == "256Mi"
    assert wanted["automountServiceAccountToken"] is wanted["enableServiceLinks"] is False
    assert {"name": "CELLBLOCK_REQUIRE_GVISOR", "value": "1"} in container["env"]
    assert wanted["imagePullSecrets"] == [{"name": "a"}, {"name": "b"}]


@pytest.mark.parametrize(
    ("field", "change"),
    [
        ("runtimeClassName", lambda pod, _: pod.pop("runtimeClassName")),
        ("containers", lambda pod, _: pod["containers"].insert(0, {"name": "mesh"})),
        ("initContainers", lambda pod, _: pod.update(initContainers=[{"name": "mesh"}])),
        ("volumes", lambda pod, _: pod.update(volumes=[{"name": "token"}])),
        ("hostNetwork", lambda pod, _: pod.update(hostNetwork=True)),
        ("env", lambda _, container: container["env"].pop()),
        ("memory limit", lambda _, container: container["resources"]["limits"].update(memory="1Ti")),
        ("cpu limit", lambda _, container: container["resources"]["limits"].pop("cpu")),
        ("securityContext.privileged", lambda _, own: own["securityContext"].update(privileged=True)),
    ],
)
def test_admission_may_move_a_pod_but_not_loosen_it(wanted, field, change):
    admitted = copy.deepcopy(wanted) | {"nodeSelector": {"pool": "sandboxes"}, "hostPID": False}
    [container] = admitted["containers"]
    container["image"], container["resources"]["limits"]["cpu"] = "mirror/kernel:1", "2"
    spec.require_unchanged(wanted, admitted)
    change(admitted, container)
    with pytest.raises(SandboxError, match=f"Kubernetes set its {field} to"):
        spec.require_unchanged(wanted, admitted)


@pytest.mark.parametrize(
    ("reference", "image_id", "pinned"),
    [
        ("team/kernel:1", f"registry.example/team/kernel@sha256:{DIGEST}", f"team/kernel@sha256:{DIGEST}"),
        ("host:5000/kernel", f"pull://host:5000/kernel@sha256:{DIGEST}", f"host:5000/kernel@sha256:{DIGEST}"),
        ("kernel:1", f"sha256:{DIGEST}", "kernel:1"),
        ("kernel:1", f"imported@sha256:{DIGEST}", "kernel:1"),
        (f"kernel@sha256:{DIGEST}", f"sha256:{'0' * 64}", f"kernel@sha256:{DIGEST}"),
    ],
)
def test_a_tag_is_pinned_to_the_digest_that_was_pulled(reference, image_id, pinned):
    assert pin(reference, image_id) == (pinned, DIGEST)


def test_an_image_with_no_digest_is_refused():
    with pytest.raises(SandboxError, match="no digest"):
        pin("kernel:1", "")


@pytest.mark.parametrize(
    ("state", "pod_status", "cause"),
    [
        ({"waiting": {"reason": "ContainerCreating"}}, {}, None),
        ({"running": {}}, {"phase": "Running"}, None),
        ({"waiting": {"reason": "ErrImagePull", "message": "denied"}}, {}, "ErrImagePull: denied"),
        ({"terminated": {"exitCode": 137, "reason": "OOMKilled"}}, {"phase": "Failed"}, "status 137"),
        ({"terminated": {"exitCode": 137}}, {"phase": "Failed", "reason": "Evicted"}, "Evicted"),
    ],
)
def test_a_pods_status_says_why_it_ended(state, pod_status, cause):
    found = status.ending({"metadata": {}, "status": {**pod_status, "containerStatuses": [{"state": state}]}})
    assert cause in found.cause if cause else found is None
    assert bool(found and found.is_out_of_memory) == ("OOMKilled" in str(state))


@pytest.mark.parametrize("handler", ["runc", "crun", "nvidia", "sysbox-runc"])
def test_a_handler_that_shares_the_nodes_kernel_is_refused(handler):
    with pytest.raises(SetupError, match=f"has the handler {handler}"):
        require_isolation({"metadata": {"name": "gvisor"}, "handler": handler})


@pytest.mark.parametrize("handler", ["runsc", "gvisor", "kata-qemu", "kata-qemu-nvidia-gpu", "crun-vm"])
def test_any_other_handler_is_taken_on_the_operators_word(handler):
    assert require_isolation({"metadata": {"name": "own"}, "handler": handler}) == handler


NAMED = {"runtime_class": "gvisor", "kubernetes_images": "default=team/kernel:1"}


@pytest.mark.parametrize(
    ("chosen", "cause"),
    [
        ({}, "has no runtime_class"),
        ({"runtime_class": "../pods"}, "a name in Kubernetes"),
        ({"runtime_class": "gvisor"}, "no container image for 'default'"),
        (NAMED | {"kubernetes_images": "team/kernel:1"}, "a name and a container image"),
        (NAMED | {"kubernetes_images": '{"default": '}, "it must be JSON"),
        (NAMED, "not in a pod"),
        (NAMED | {"kubernetes_url": "http://127.0.0.1:1"}, "looks like https://"),
        (NAMED | {"kubernetes_url": "https://127.0.0.1:1"}, "needs kubernetes_token_path"),
    ],
)
def test_bad_settings_are_refused_before_any_request(tmp_path, monkeypatch, chosen, cause):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.setattr(api, "SERVICE_ACCOUNT", tmp_path)
    with pytest.raises(SetupError, match=cause):
        provision(settings.load(backend="kubernetes", **chosen), tmp_path / "sandboxes", print)


@pytest.mark.parametrize("text", ["default=a/b:1, r=a/r", '{"default": "a/b:1", "r": "a/r"}'])
def test_images_are_named_in_the_environment_as_pairs_or_as_json(monkeypatch, text):
    monkeypatch.setenv("CELLBLOCK_KUBERNETES_IMAGES", text)
    assert settings.load().kubernetes_images == {"default": "a/b:1", "r": "a/r"}
