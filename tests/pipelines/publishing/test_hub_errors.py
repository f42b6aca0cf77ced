"""These tests cover the Hub's error responses and `Retry-After`, in uploads and downloads."""

import time
from email.utils import formatdate

import pytest

from converters.errors import InputError
from pipelines.inputs.hub import fetch_files, fetch_metadata, list_files
from tests.pipelines.publishing.test_publish import PUBLISH_ROUTES, WRITE_ROUTES, publish
from tests.support.engines import build
from tests.support.writable_hub import SIGNATURE, ErrorResponse, Repo

BUSY = ErrorResponse(429, headers={"Retry-After": "42"})


@pytest.fixture(scope="module")
def built(tiny, tmp_path_factory, no_children):
    output = tmp_path_factory.mktemp("hub_errors")
    build(tiny, output, {"a": {"format": "gguf", "type": "f16"}}, validate=True)
    return output


def long_waits(hub):
    """Return the waits that are longer than the client's own backoff of up to 8 seconds."""
    return [seconds for seconds in hub.waits if seconds > 8]


@pytest.mark.parametrize("route", PUBLISH_ROUTES)
def test_each_request_of_a_publish_honours_retry_after(built, hub, route):
    hub.faults[route] = [BUSY, ErrorResponse(503, headers={"Retry-After": "17"})]
    assert "Published" in publish(built, "--repo", "me/x")
    assert long_waits(hub) == [42, 17]


def test_a_wait_may_be_a_date_or_a_rate_limit(built, hub):
    dated = ErrorResponse(503, headers={"Retry-After": formatdate(time.time() + 200, usegmt=True)})
    hub.faults["access"] = [dated, ErrorResponse(429, headers={"RateLimit": '"api";r=0;t=55'})]
    publish(built, "--repo", "me/x")
    assert hub.waits == [pytest.approx(150, abs=51), 55]


@pytest.mark.parametrize("route", ["put", "commit"])
def test_a_wait_of_hours_ends_the_command_with_no_early_retry(built, hub, route):
    hub.faults[route] = [ErrorResponse(429, headers={"Retry-After": "7200"})]
    assert "asks for a wait of 7200 s" in publish(built, "--repo", "me/x", status=1)
    assert (hub.requests.count(route), hub.waits) == (1, [])


@pytest.mark.parametrize(
    ("route", "status", "exit_status"), [("create", 403, 2), ("batch", 403, 2), ("commit", 400, 1)]
)
def test_the_hubs_own_reason_is_shown(built, hub, route, status, exit_status):
    reason = f"Private storage limit reached, see {hub.address}/plans?signature={SIGNATURE}"
    hub.faults[route] = [ErrorResponse(status, {"error": reason})]
    output = publish(built, "--repo", "me/x", status=exit_status)
    assert f"It says: Private storage limit reached, see {hub.address}/plans." in output


def test_a_public_repository_with_no_branch_gets_no_private_file(built, hub):
    hub.repos["me/x"] = Repo(has_main=False)
    assert "is public already" in publish(built, "--repo", "me/x", "--private", status=2)
    assert not WRITE_ROUTES.intersection(hub.requests)


@pytest.mark.parametrize("route", ["create", "put"])
def test_a_repository_that_turns_out_public_gets_no_commit(built, hub, route):
    hub.faults[route] = [lambda: hub.repos.update({"me/x": Repo(private=False)})]
    assert "is public already" in publish(built, "--repo", "me/x", "--private", status=2)
    assert "commit" not in hub.requests
    assert route == "put" or not hub.received


@pytest.fixture
def model(hub, tiny):
    files = {path.name: path.read_bytes() for path in tiny.iterdir()}
    hub.repos["me/model"] = Repo(commits=[files])
    return files


def test_each_request_of_a_download_honours_retry_after(hub, model):
    hub.faults = {route: [BUSY, None] * 100 for route in ("info", "tree", "resolve")}
    outline = fetch_metadata("me/model", None)
    fetch_files("me/model", outline.path.name, outline.headers)
    hub.repos["me/other"] = Repo(commits=[model])
    assert list_files("me/other", None)[1] == model.keys()
    assert outline.headers
    assert all((outline.path / name).read_bytes() == model[name] for name in outline.headers)
    refused = sum(100 - faults.count(BUSY) for faults in hub.faults.values())
    assert long_waits(hub) == [42] * refused


def test_an_earlier_download_is_used_at_once_when_the_hub_is_busy(hub, model):
    first = fetch_metadata("me/model", None)
    hub.faults["info"] = [BUSY] * 10
    assert (fetch_metadata("me/model", None).path, long_waits(hub)) == (first.path, [])


def test_a_refused_download_shows_the_hubs_reason(hub, model):
    hub.faults["info"] = [
        ErrorResponse(403, {"error": "This token may not read public repositories"})
    ]
    with pytest.raises(InputError, match="It says: This token may not read public repositories"):
        fetch_metadata("me/model", None)
