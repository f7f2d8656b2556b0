"""Credentials, regions and retries, against a mock of AWS."""

import hashlib
import json
from pathlib import Path

import pytest

from aws import TOKEN, aws, error
from command_line import SMALL_FLAGS, command_line
from harness import Server, eventually
from served import SMALL, create, run

ROLE = "arn:aws:iam::123456789012:role/server"
KEYS = {"AWS_ACCESS_KEY_ID": "variables", "AWS_SECRET_ACCESS_KEY": "secret"}
EMPTY = 200, "<ListBucketResult><IsTruncated>false</IsTruncated></ListBucketResult>", {}


@pytest.fixture
def mock():
    with aws() as mock:
        yield mock


def leading_to(mock):
    """As a proxy, it also catches and refuses whatever is meant for the real AWS."""
    return {"AWS_ENDPOINT_URL": mock.url, "https_proxy": mock.url, "http_proxy": mock.url, "no_proxy": "-"}


def instance(mock):
    return {"AWS_EC2_METADATA_DISABLED": "false", "AWS_EC2_METADATA_SERVICE_ENDPOINT": mock.url}


@pytest.fixture
def cli(mock):
    with command_line() as cli:
        cli.variables |= leading_to(mock)
        yield cli


def pull(cli):
    """Makes one request to S3, for a snapshot that is not there. Returns the error."""
    return cli.attempt("snapshot", "pull", "s3://agents/saved", "copy").stderr


def signer(cli, mock):
    assert "there is no snapshot" in pull(cli)
    return mock.requests[-1].key


def test_each_source_of_credentials_wins_over_those_after_it_in_awss_order(cli, mock):
    cli.variables["HOME"] = str(cli.folder)
    assert "S3 needs credentials" in pull(cli)
    cli.variables |= instance(mock)
    assert signer(cli, mock) == "instance1"
    cli.write("token", TOKEN)
    cli.variables["AWS_CONTAINER_CREDENTIALS_FULL_URI"] = f"{mock.url}/container"
    cli.variables["AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"] = "token"
    assert signer(cli, mock) == "container2"
    cli.variables |= {"AWS_WEB_IDENTITY_TOKEN_FILE": "token", "AWS_ROLE_ARN": ROLE}
    assert signer(cli, mock) == "web3"

    answer = json.dumps({"Version": 1, "AccessKeyId": "process", "SecretAccessKey": "secret"})
    sso = "sso_start_url = https://a.example\nsso_region = eu-west-1\nsso_account_id = 1\nsso_role_name = r"
    role = f"role_arn = {ROLE}\nsource_profile = default"
    profiles = f"[default]\ncredential_process = echo '{answer}'\n"
    profiles += f"[profile sso]\n{sso}\n[profile role]\n{role}\n"
    cli.write("aws-config", profiles)
    session = json.dumps({"accessToken": TOKEN, "expiresAt": "2999-01-01T00:00:00Z"})
    cli.write(f".aws/sso/cache/{hashlib.sha1(b'https://a.example').hexdigest()}.json", session)
    for profile, key in [("default", "process"), ("sso", "sso4"), ("role", "role-of-process-5")]:
        cli.variables["AWS_PROFILE"] = profile
        assert signer(cli, mock) == key
    cli.variables |= KEYS
    assert signer(cli, mock) == "variables"


def test_a_file_is_read_as_people_save_it_and_a_source_that_fails_is_named(cli, mock):
    lines = [
        "[default]", "# old", "AWS_ACCESS_KEY_ID=file", "aws_secret_access_key = a#b", "aws_session_token =",
    ]
    cli.write("credentials", "\ufeff" + "\r\n".join(lines))
    assert signer(cli, mock) == "file" and "x-amz-security-token" not in mock.requests[-1].headers
    cli.write("credentials", "[default]\n[hunter2\n")
    assert "line 2" in pull(cli) and "hunter2" not in pull(cli)
    cli.write("credentials", "[default]\ncredential_process = echo locked >&2 && false\n")
    assert "locked" in pull(cli)
    cli.write("credentials", "")
    cli.write("token", "stale")
    cli.variables |= {"AWS_WEB_IDENTITY_TOKEN_FILE": "token", "AWS_ROLE_ARN": ROLE}
    assert "InvalidIdentityToken" in pull(cli)


def test_a_bucket_is_followed_from_the_region_in_the_settings_to_its_own(cli, mock):
    def regions():
        mock.requests.clear()
        signer(cli, mock)
        return [request.region for request in mock.requests]

    moved = error(301, "PermanentRedirect", **{"x-amz-bucket-region": "ap-south-1"})
    mock.s3 = lambda request: error(404, "NoSuchKey") if request.region == "ap-south-1" else moved
    cli.variables |= KEYS
    assert regions() == ["us-east-1", "ap-south-1"]
    cli.write("aws-config", "[default]\nregion = eu-west-1\n")
    assert regions() == ["eu-west-1", "ap-south-1"]
    cli.variables["AWS_REGION"] = "ap-south-1"
    assert regions() == ["ap-south-1"]


def test_retries_outlast_many_quick_failures_and_wait_as_long_as_they_are_told(cli, mock):
    answers = [error(503, "SlowDown", **{"Retry-After": "3"}), *[error(500, "InternalError")] * 8]
    mock.s3 = lambda _: answers.pop(0) if answers else error(404, "NoSuchKey")
    cli.variables |= KEYS
    del cli.variables["AWS_MAX_ATTEMPTS"]
    signer(cli, mock)
    assert len(mock.requests) == 10 and mock.requests[1].time - mock.requests[0].time >= 3


def test_plain_http_goes_to_the_proxy_as_curl_would_send_it(cli, mock):
    cli.variables |= {**KEYS, "AWS_ENDPOINT_URL": "http://store.invalid:9000"}
    cli.variables["ALL_PROXY"] = "socks5://127.0.0.1:1"
    signer(cli, mock)
    assert mock.requests[-1].path.startswith("http://store.invalid:9000/agents/")


def test_a_supervisor_renews_its_credentials_with_no_secret_in_its_environment(cli, mock):
    mock.s3 = lambda _: EMPTY
    mock.lifetime = 4
    cli.variables["AWS_CONTAINER_CREDENTIALS_FULL_URI"] = f"{mock.url}/container"
    cli.variables["AWS_CONTAINER_AUTHORIZATION_TOKEN"] = TOKEN
    cli.write("box.yaml", "s3: {sts: false, requester_pays: true, mounts: ['s3://agents/in:/in:ro']}")
    sandbox = cli("create", *SMALL_FLAGS, "--config", "box.yaml")
    eventually(
        "a request has renewed credentials",
        lambda: not cli("exec", sandbox, "ls", "/in") and len({request.key for request in mock.requests}) > 1,
    )
    assert {request.headers["x-amz-request-payer"] for request in mock.requests} == {"requester"}
    [row] = json.loads(cli("ls", "--json"))
    assert TOKEN not in Path(f"/proc/{row['pid']}/environ").read_text()


def test_a_sandbox_that_was_made_for_aws_is_not_resumed_on_another_store(cli, mock):
    mock.s3 = lambda _: EMPTY
    cli.variables |= {**KEYS, "AWS_MAX_ATTEMPTS": "1"}
    del cli.variables["AWS_ENDPOINT_URL"]
    sandbox = cli("create", *SMALL_FLAGS, "--s3-no-sts", "--s3-mount", "s3://agents/in:/in:ro")
    cli("pause", sandbox)
    cli.variables["AWS_ENDPOINT_URL"] = mock.url
    cli("resume", sandbox)
    assert cli.attempt("exec", sandbox, "ls", "/in").returncode != 0


def test_a_server_on_an_instance_asks_for_credentials_once_and_is_ready_only_while_its_store_works(mock):
    def readiness():
        return server.request("GET", "/readyz")

    mock.s3 = lambda _: EMPTY
    store = {"bucket": "agents", "role_arn": ROLE, "external_id": "x7", "user": "auth0|64f1c2"}
    with Server({**SMALL, "s3": store}, env=leading_to(mock) | instance(mock)) as server:
        server.wait_until_ready()
        mock.requests.clear()
        for _ in range(2):
            assert run(create(server), "ls -A /private") == ""
        assert [key for key in mock.issued if not key.startswith("role-of-instance1-x7")] == ["instance1"]
        listing = "prefix=users%2Fauth0..7C64f1c2%2F&delimiter=%2F"
        assert any(request.path.endswith(listing) for request in mock.requests)

        mock.s3 = lambda _: error(403, "AccessDenied")
        eventually("it is not ready", lambda: readiness().status_code == 503)
        assert "S3" in readiness().text and "AccessDenied" in server.wait_for("store_unusable")["error"]
        mock.s3 = lambda _: EMPTY
        server.wait_until_ready()
