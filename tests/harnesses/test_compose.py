"""Compose files as Inspect's tasks have them, and the names under which tasks' images are pulled."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from interpreter import InspectConfig
from interpreter.client.inspect_compose import interpolate, read_compose, variables_for
from interpreter.client.task_images import name_for
from interpreter.models.images import IMAGE_NAME


def read(**service):
    variables = variables_for({"task id": 7}) | {"OWN": "Inspect's", "EMPTY": ""}
    return read_compose({"services": {"default": {"image": "task", **service}}}, variables)


def test_one_service_gives_a_sessions_options():
    options = read(
        image="example.com/tasks:${SAMPLE_METADATA_TASK_ID}",
        command="tail -f /dev/null",
        init=True,
        user="agent",
        working_dir="/testbed",
        environment=["A=$$1=${UNSET:-2}", "OWN", "UNSET", "B=${EMPTY-3}${EMPTY:-4}"],
        network_mode="none",
        mem_limit="0.5GB",
        deploy={"resources": {"limits": {"cpus": "1.5"}}},
        pids_limit=-1,
        **{"x-local": True},
    )
    assert options == InspectConfig(
        image="example.com/tasks:7",
        root=True,
        user="agent",
        cwd="/testbed",
        env={"A": "$1=2", "OWN": "Inspect's", "B": "4"},
        egress=False,
        limits={"memory_mb": 512, "cpus": 1.5},
    )


def test_numbers_and_truth_values_are_read_as_compose_reads_them():
    options = read(user=1000, environment={"A": 1, "B": True, "OWN": None}, mem_limit=2**29, cpus=2)
    assert (options.user, options.env) == ("1000", {"A": "1", "B": "true", "OWN": "Inspect's"})
    assert (options.limits.memory_mb, options.limits.cpus) == (512, 2)


@pytest.mark.parametrize("compose", [None, "text", {"version": "3"}, {"services": {"default": None}}])
def test_a_file_with_no_service_is_refused(compose):
    with pytest.raises(ValueError, match="has no services"):
        read_compose(compose, {})


@pytest.mark.parametrize("command", ["sleep infinity", ["/bin/sh", "-c", "tail -f /dev/null"], "/bin/bash"])
def test_a_command_that_only_keeps_a_container_alive_is_left_out(command):
    assert read(command=command) == read()


@pytest.mark.parametrize(
    ("service", "cause"),
    [
        ({"image": None, "build": "."}, "names none"),
        ({"volumes": ["./a:/a"], "privileged": True}, "also has privileged, volumes"),
        ({"command": "sh -c 'sleep 1; ./serve'"}, "does more than keep it alive"),
        ({"network_mode": "host"}, "network_mode host"),
        ({"deploy": {"resources": {"reservations": {"devices": [{}]}}}}, "reserves devices"),
        ({"mem_limit": "plenty"}, "'plenty' is no size"),
        ({"image": "${EMPTY:?name the image}"}, "needs the variable EMPTY: name the image"),
    ],
)
def test_more_than_a_session_can_be_is_refused_with_the_cause(service, cause):
    with pytest.raises(ValueError, match=cause):
        read(**service)


@given(st.text("$a{}:-?"), st.text("$a{}:-?"))
def test_escaped_text_and_a_variables_value_stay_as_they_are(text, value):
    assert interpolate(text.replace("$", "$$") + "${a}", {"a": value}) == text + value


@given(st.text(min_size=1), st.text(min_size=1))
def test_each_reference_has_a_valid_name_of_its_own(reference, other):
    assert re.fullmatch(IMAGE_NAME, name_for(reference))
    assert (name_for(reference) == name_for(other)) == (reference == other)
