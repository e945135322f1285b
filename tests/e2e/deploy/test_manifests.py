"""The manifests against the Kubernetes schemas, one another and the Dockerfile."""

import json
import subprocess
from pathlib import PurePath

import kubernetes_validate
import pytest
import yaml

from tests.support.daemon import CHECKOUT, GPULOOM, checkout_environment

OLDEST, NEWEST = "1.25", "1.37"


@pytest.mark.parametrize("version", [OLDEST, NEWEST])
def test_every_manifest_fits_its_schema(manifests, version):
    for manifest in manifests.values():
        assert kubernetes_validate.validate(manifest, version, strict=True) == version
    assert set(manifests) == {
        "ConfigMap",
        "Deployment",
        "HorizontalPodAutoscaler",
        "PersistentVolumeClaim",
        "PodDisruptionBudget",
        "Service",
    }


def test_an_unknown_field_fails_in_every_manifest(manifests):
    for manifest in manifests.values():
        manifest.get("spec", manifest)["misspelt"] = 1
        with pytest.raises(kubernetes_validate.ValidationError, match="misspelt"):
            kubernetes_validate.validate(manifest, NEWEST, strict=True)


@pytest.mark.parametrize(
    ("probe", "complaint"),
    [
        ({"httpGet": {"port": "http", "paht": "/ready"}}, "'paht' was unexpected"),
        ({"httpGet": {"path": "/ready"}}, "'port' is a required property"),
        ({"periodSeconds": "5s"}, "'5s' is not of type"),
    ],
)
def test_a_mistake_deep_in_the_pod_fails(manifests, container, probe, complaint):
    container["readinessProbe"] = probe
    with pytest.raises(kubernetes_validate.ValidationError, match=complaint):
        kubernetes_validate.validate(manifests["Deployment"], NEWEST, strict=True)


def test_the_manifests_name_one_another(manifests, pod, container):
    deployment = manifests["Deployment"]
    selectors = [
        deployment["spec"]["selector"]["matchLabels"],
        manifests["Service"]["spec"]["selector"],
        manifests["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"],
        pod["topologySpreadConstraints"][0]["labelSelector"]["matchLabels"],
    ]
    assert selectors == [deployment["spec"]["template"]["metadata"]["labels"]] * 4
    names = {kind: manifest["metadata"]["name"] for kind, manifest in manifests.items()}
    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    assert set(volumes) == {mount["name"] for mount in container["volumeMounts"]}
    assert volumes["config"]["configMap"]["name"] == names["ConfigMap"]
    assert volumes["models"]["persistentVolumeClaim"]["claimName"] == names["PersistentVolumeClaim"]
    assert manifests["HorizontalPodAutoscaler"]["spec"]["scaleTargetRef"]["name"] == names["Deployment"]
    ports = {container[f"{kind}Probe"]["httpGet"]["port"] for kind in ("startup", "readiness", "liveness")}
    assert (
        ports == {manifests["Service"]["spec"]["ports"][0]["targetPort"]} == {container["ports"][0]["name"]}
    )


def test_the_pod_suits_the_image(pod, container, image):
    start = json.loads(image["CMD"])
    flags = dict(zip(start[1::2], start[2::2], strict=True))
    mounts = {mount["name"]: mount for mount in container["volumeMounts"]}
    assert not container.keys() & {"command", "args"}
    assert container["ports"][0]["containerPort"] == int(flags["--port"])
    assert mounts["config"]["mountPath"] == str(PurePath(flags["--config"]).parent)
    assert mounts["state"] == {"name": "state", "mountPath": image["VOLUME"]}
    assert not any("subPath" in mount for mount in mounts.values())
    assert f"ARG USER_ID={pod['securityContext']['runAsUser']}\n" in (CHECKOUT / "Dockerfile").read_text()


def test_the_image_finds_the_driver_where_gke_mounts_it(image):
    assert "LD_LIBRARY_PATH=/usr/local/nvidia/lib64" in image["ENV"].split()


def test_the_line_for_k3s_is_valid_once_it_is_uncommented():
    text = (CHECKOUT / "deploy/kubernetes/deployment.yaml").read_text()
    deployment = yaml.safe_load(text.replace("# runtimeClassName", "runtimeClassName"))
    assert deployment["spec"]["template"]["spec"]["runtimeClassName"] == "nvidia"
    assert kubernetes_validate.validate(deployment, NEWEST, strict=True) == NEWEST


def test_the_config_passes_check_and_the_grace_period_covers_its_drain(manifests, pod, container, tmp_path):
    (tmp_path / "config.yml").write_text(manifests["ConfigMap"]["data"]["config.yml"])
    check = subprocess.run(
        [*GPULOOM, "check", "--json"],
        cwd=tmp_path,
        env=checkout_environment(),
        capture_output=True,
        text=True,
    )
    assert (check.returncode, "warning" in check.stderr) == (0, False), check.stderr
    limits = json.loads(check.stdout)["limits"]
    _, pause_s = container["lifecycle"]["preStop"]["exec"]["command"]
    assert limits["shutdown_timeout_s"] == limits["drain_timeout_s"]
    assert pod["terminationGracePeriodSeconds"] == int(pause_s) + limits["shutdown_timeout_s"] + 20
