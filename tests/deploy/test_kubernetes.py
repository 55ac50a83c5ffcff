import base64
import json
import re
import shutil
import subprocess

import pytest

from tests.deploy.compose import ROOT
from tests.deploy.containers import Gateway, Redis, readdress, remembered, succeeds, wait_for_status
from tests.support.processes import Server, free_port, wait_for


@pytest.fixture(scope="module")
def manifests(tmp_path_factory):
    example = shutil.copytree(ROOT / "deploy/kubernetes", tmp_path_factory.mktemp("k") / "kubernetes") / "example"
    for secrets in example.glob("*.env"):
        secrets.unlink()
    subprocess.run([example / "make-secrets"], check=True)
    return example


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    """Of a real API server. It has no nodes, so it validates and admits, and runs nothing."""
    folder = tmp_path_factory.mktemp("cluster")
    subprocess.run(["openssl", "genrsa", "-out", "accounts.key", "2048"], cwd=folder, check=True)
    (folder / "tokens.csv").write_text("token,admin,1,system:masters")
    etcd_port, port = free_port(), free_port()
    etcd = f"http://127.0.0.1:{etcd_port}"
    etcd_command = f"""etcd --listen-client-urls={etcd} --advertise-client-urls={etcd}
        --listen-peer-urls=http://127.0.0.1:{free_port()}"""
    server_command = f"""kube-apiserver --etcd-servers={etcd} --secure-port={port} --cert-dir=.
        --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none
        --token-auth-file=tokens.csv --service-cluster-ip-range=10.0.0.0/24 --service-account-issuer=test
        --service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key"""
    client = ["kubectl", "--kubeconfig=/dev/null", f"--cache-dir={folder}", "--token=token"]
    client += [f"--server=https://127.0.0.1:{port}", f"--certificate-authority={folder}/apiserver.crt"]
    with Server(etcd_command.split(), etcd_port, folder), Server(server_command.split(), port, folder):
        wait_for(lambda: succeeds([*client, "get", "--raw=/readyz"]), 120)
        yield client


@pytest.fixture(scope="module")
def applied(manifests, kubectl):
    """The objects as the API server took them. It warns of a deprecated field, or of a pod that it would refuse."""
    built = subprocess.check_output(["kustomize", "build", manifests])
    apply = [*kubectl, "apply", "--validate=strict", "--warnings-as-errors", "--filename=-", "--output=json"]
    return json.loads(subprocess.check_output(apply, input=built))["items"]


def one(applied, kind, name=None):
    (found,) = (item for item in applied if item["kind"] == kind and name in (None, item["metadata"]["name"]))
    return found


def pod(applied, kind):
    return one(applied, kind)["spec"]["template"]["spec"]


def environment(applied, container):
    def variables(kind, reference):
        data = one(applied, kind, reference["name"])["data"]
        return {name: base64.b64decode(value).decode() for name, value in data.items()} if kind == "Secret" else data

    env = {}
    for source in container.get("envFrom", []):
        ((kind, reference),) = source.items()
        env |= variables({"secretRef": "Secret", "configMapRef": "ConfigMap"}[kind], reference)
    for variable in container["env"]:
        secret = variable.get("valueFrom", {}).get("secretKeyRef")
        env[variable["name"]] = variables("Secret", secret)[secret["key"]] if secret else variable["value"]
    return env


def test_each_selector_picks_the_pods_that_it_should(applied):
    gateway = one(applied, "Deployment")["spec"]["template"]["metadata"]["labels"]
    redis = one(applied, "StatefulSet")["spec"]["template"]["metadata"]["labels"]
    assert gateway != redis
    assert one(applied, "Service", "responses-gateway")["spec"]["selector"] == gateway
    assert one(applied, "Service", "responses-gateway-redis")["spec"]["selector"] == redis
    assert one(applied, "PodDisruptionBudget")["spec"]["selector"] == {"matchLabels": gateway}
    policy = one(applied, "NetworkPolicy")["spec"]
    (allowed,) = policy["ingress"][0]["from"][0]["podSelector"]["matchExpressions"]
    assert policy["podSelector"] == {"matchLabels": redis}
    assert allowed["values"] == [gateway[allowed["key"]]]


def test_the_pods_port_and_user_are_the_images(applied, image):
    spec = pod(applied, "Deployment")
    assert spec["containers"][0]["ports"][0]["containerPort"] == int(image.env["RG_PORT"])
    assert "{runAsUser}:{runAsGroup}".format(**spec["securityContext"]) == image.user


def test_the_grace_period_outlasts_the_drain(applied):
    spec = pod(applied, "Deployment")
    env = environment(applied, spec["containers"][0])
    assert spec["terminationGracePeriodSeconds"] >= int(env["RG_DRAIN_DELAY"]) + int(env["RG_DRAIN_TIMEOUT"]) + 10


def test_the_ingress_does_not_publish_the_metrics(applied):
    paths = [path["path"] for rule in one(applied, "Ingress")["spec"]["rules"] for path in rule["http"]["paths"]]
    assert "/v1" in paths
    assert not any("/metrics".startswith(path) for path in paths)


def test_the_pod_monitor_names_the_gateways_pods_port_and_key(applied, manifests, tmp_path):
    example = shutil.copytree(manifests.parent, tmp_path / "kubernetes") / "example"
    kustomization = example / "kustomization.yaml"
    kustomization.write_text(re.sub(r"(?m)^#(?=components|  -)", "", kustomization.read_text()))
    built = subprocess.check_output(["kustomize", "build", example]).split(b"\n---\n")
    (document,) = (document for document in built if b"kind: PodMonitor" in document)
    as_json = ["kubectl", "--kubeconfig=/dev/null", "annotate", "--local", "--filename=-", "--output=json", "a=b"]
    monitor = json.loads(subprocess.check_output(as_json, input=document))["spec"]
    (endpoint,), template = monitor["podMetricsEndpoints"], one(applied, "Deployment")["spec"]["template"]
    container, credentials = template["spec"]["containers"][0], endpoint["authorization"]["credentials"]
    assert monitor["selector"]["matchLabels"] == template["metadata"]["labels"]
    assert template["metadata"]["labels"][monitor["jobLabel"]] == "responses-gateway"
    assert endpoint["port"] == container["ports"][0]["name"]
    key = base64.b64decode(one(applied, "Secret", credentials["name"])["data"][credentials["key"]])
    assert key.decode() == environment(applied, container)["RG_METRICS_KEY"]


def test_secrets_are_private_and_never_replaced(manifests):
    before = {file: file.read_text() for file in manifests.glob("*.env")}
    assert [file.stat().st_mode & 0o777 for file in before] == [0o600, 0o600]
    assert not succeeds([manifests / "make-secrets"])
    assert {file: file.read_text() for file in before} == before


async def test_the_pods_serve_a_chain_and_turn_unready_but_alive_on_sigterm(applied, image, engine, tmp_path):
    (store,), (container,) = pod(applied, "StatefulSet")["containers"], pod(applied, "Deployment")["containers"]
    secret = environment(applied, store)
    arguments = [argument.replace("$(REDISCLI_AUTH)", secret["REDISCLI_AUTH"]) for argument in store["args"]]
    redis = Redis(tmp_path, store["command"] + arguments, store["readinessProbe"]["exec"]["command"], secret)
    addresses = {
        "responses-gateway-redis:6379": f"127.0.0.1:{redis.port}",
        "http://vllm.inference.svc.cluster.local:8000": engine.url,
    }
    gateway = Gateway(tmp_path, image, readdress(environment(applied, container), addresses))
    client = gateway.client.with_key(gateway.env["RG_API_KEY"].partition(":")[2])
    kubelet = client.with_key(None)
    started, alive, ready = (
        container[f"{name}Probe"]["httpGet"]["path"] for name in ("startup", "liveness", "readiness")
    )

    with redis.up(), gateway.up() as server:
        await kubelet.ok("GET", started)
        await wait_for_status(kubelet, ready)
        first = await client.create(input="one")
        assert (await kubelet.get("/metrics")).status_code == 401
        assert 'tenant="default"' in (await client.with_key(gateway.env["RG_METRICS_KEY"]).get("/metrics")).text
        server.process.terminate()
        await wait_for_status(kubelet, ready, 503)
        await kubelet.ok("GET", alive)
        assert await remembered(client, first) == ["one"]
